//! Adds many nodes at once to a capture, whoever is making it.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, CapturePoint, Error, ErrorKind, GraphEditor, Result};

use super::recording::{Recording, session_of};
use crate::{
    base::{error::invalid, id::Slot},
    graph::{
        Definition, EdgeKind, Link, NodePosition,
        calls::{self, Dependencies},
    },
    op::{Action, OperationData, Ptr},
};

/// Makes the stream's next work follow all of `ends`.
fn continue_after(point: &CapturePoint<'_>, graph: &mut Definition, ends: &[Slot]) -> Result<()> {
    // SAFETY: nothing here copies or instantiates the capture's graph.
    let root = unsafe { point.graph() };
    let end = match *ends {
        [] => return Ok(()),
        [only] => only,
        _ => {
            let after = ends.iter().map(|&end| Link::new(end, EdgeKind::Completion)).collect();
            let join = OperationData::of(Action::Empty).into_version();
            graph
                .add(root, NodePosition { parent: None, after }, join)
                .map_err(|(error, _)| error)?
        }
    };
    // SAFETY: the node has just been added to the capture's graph.
    unsafe { point.continue_after(graph.topology[end].raw.0) }
}

/// Has `add` put nodes behind the ones that it is shown, and return those that end them. If they
/// `need_guard`, only a capture of ours takes them.
pub(crate) fn splice(
    stream: &handles::Stream,
    need_guard: bool,
    add: impl FnOnce(&mut Definition, &GraphEditor<'_>, &[Slot]) -> Result<Vec<Slot>>,
) -> Result<()> {
    // Within `Capture::foreign`, the nodes are read back with the other library's.
    if let Some(session) = session_of(stream)?
        && !session.failing_on(session.at(stream, |it, _| Ok(it.is_lent)))?
    {
        return session.failing_on(session.at(stream, |recording, point| {
            recording.expect_not_lent()?;
            let after = Vec::from_iter(recording.place(point)?.after.iter().map(|link| link.from));
            let Recording { graph, importer, .. } = recording;
            // A capture has lost no node, so the new ones take the next slots.
            let first = graph.topology.len();
            // SAFETY: nothing here copies or instantiates the capture's graph.
            let ends = add(graph, unsafe { point.graph() }, &after)?;
            continue_after(point, graph, &ends)?;
            (first..graph.topology.len()).for_each(|slot| importer.note(graph, Slot(slot as u32)));
            Ok(())
        }));
    }

    // This knows only the new nodes, and its own handle stays empty.
    let mut graph = Definition::new(handles::Graph::new(stream.context())?);
    graph.is_being_captured = true;
    graph.lend();
    let spliced = stream.at_capture_point(|point| {
        if need_guard {
            let cause = "it uses pinned memory or the host, and another library's launches would not guard that";
            return Err(Error::new(ErrorKind::Unsupported, cause).advising("use device buffers"));
        }
        let after = Dependencies::on(point.dependencies().iter().map(|&(raw, _)| Ptr(raw)));
        // SAFETY: the graph is not copied or instantiated, and those are its nodes.
        let (root, start) = unsafe { (point.graph(), calls::add(point.graph(), &after, &Action::Empty)?) };
        let start = graph.adopt_empty(start);
        let ends = add(&mut graph, root, &[start])?;
        continue_after(point, &mut graph, if ends.is_empty() { std::slice::from_ref(&start) } else { &ends })
    });
    spliced?
        .ok_or_else(|| invalid("the stream is not being captured").advising("`launch` it instead"))
}
