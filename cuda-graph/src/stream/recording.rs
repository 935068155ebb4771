//! The captures that are under way, and how our operations enter them.
//!
//! An operation is not put on the capturing stream. It is added to the capture's graph as it would
//! be to any other, behind what the stream has so far, and the stream goes on from that node. The
//! driver alone knows which streams are in which capture, so forks by any library count.
//!
//! Lock order: the context's captures, the list of recordings, one recording, a graph to embed.
#![allow(unsafe_code)]

use std::{
    sync::{Arc, Mutex},
    thread::{self, ThreadId},
};

use cuda_handles::{
    self as handles, CaptureId, CapturePoint, Error, ErrorKind, GraphEditor, Result,
};
use rustc_hash::FxHashMap;

use crate::{
    base::{id::Slot, sync::lock},
    device::event::EventId,
    graph::{Definition, Importer, Insertion, Link, Node, NodePosition},
    op::{Action, OperationBox, OperationData, Priority, Ptr},
};

pub(crate) struct Recording {
    pub(crate) graph: Definition,
    pub(crate) importer: Importer,
    /// The first failure of any thread's submission.
    pub(crate) failure: Option<Error>,
    /// While another library adds nodes whose owners are not known yet.
    pub(crate) is_lent: bool,
    /// For each event with a record node, one that the driver has captured behind that node. The
    /// program's own would be useless afterwards.
    stand_ins: FxHashMap<EventId, handles::Event>,
    /// What the capture needs until its end.
    streams: Vec<handles::Stream>,
    events: Vec<handles::Event>,
}

/// A capture's recording, which is gone once the capture begins to end.
pub(crate) struct Session {
    id: CaptureId,
    context: handles::Context,
    thread: ThreadId,
    recording: Mutex<Option<Recording>>,
}

static SESSIONS: Mutex<Vec<Arc<Session>>> = Mutex::new(Vec::new());

pub(crate) fn ended() -> Error {
    Error::new(ErrorKind::CaptureFailed, "the capture has ended")
}

/// Keeps a session listed.
pub(crate) struct Listing(pub(crate) Arc<Session>);

impl Listing {
    pub(crate) fn new(
        id: CaptureId,
        graph: &handles::Graph,
        insertion: Option<&Insertion>,
    ) -> Self {
        let (failure, is_lent, stand_ins, streams, events) = Default::default();
        let mut importer = Importer::default();
        let (context, mut graph) = (graph.context().clone(), Definition::new(graph.clone()));
        graph.is_being_captured = true;
        insertion.inspect(|it| importer.start_at(&mut graph, it));
        let recording = Recording { graph, importer, failure, is_lent, stand_ins, streams, events };
        let (thread, recording) = (thread::current().id(), Mutex::new(Some(recording)));
        let session = Arc::new(Session { id, context, thread, recording });
        lock(&SESSIONS).push(session.clone());
        Self(session)
    }

    pub(crate) fn take(&self) -> Option<Recording> {
        lock(&self.0.recording).take()
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        lock(&SESSIONS).retain(|session| !Arc::ptr_eq(session, &self.0));
        if let Some(abandoned) = self.take() {
            self.0.context.drop_later(abandoned);
        }
    }
}

impl Recording {
    pub(crate) fn expect_not_lent(&self) -> Result<()> {
        if self.is_lent {
            let cause =
                "another library's work is being captured; add this before or after `foreign`";
            return Err(Error::new(ErrorKind::Capturing, cause));
        }
        Ok(())
    }

    /// The place of the stream's next work.
    pub(super) fn place(&self, point: &CapturePoint<'_>) -> Result<NodePosition> {
        let link = |&(raw, data): &_| Ok(Link::from_raw(self.importer.slot_of(Ptr(raw))?, data));
        Ok(NodePosition {
            parent: None,
            after: point.dependencies().iter().map(link).collect::<Result<_>>()?,
        })
    }

    /// Has `add` make the stream's next node.
    pub(crate) fn append(
        &mut self,
        point: &CapturePoint<'_>,
        add: impl FnOnce(&mut Definition, &GraphEditor<'_>, NodePosition) -> Result<Slot>,
    ) -> Result<Node> {
        self.expect_not_lent()?;
        let place = self.place(point)?;
        // SAFETY: `add` only adds nodes, and neither copies nor instantiates the capture's graph.
        let slot = add(&mut self.graph, unsafe { point.graph() }, place)?;
        self.importer.note(&self.graph, slot);
        let node = self.graph.node(slot);
        // SAFETY: the node has just been added to the capture's graph.
        unsafe { point.continue_after(node.raw.0) }.map(|()| node)
    }
}

impl Session {
    fn with<T>(&self, visit: impl FnOnce(&mut Recording) -> T) -> Result<T> {
        lock(&self.recording).as_mut().map(visit).ok_or_else(ended)
    }

    /// Runs `visit` at the point that `stream` has reached in this capture.
    pub(crate) fn at<T>(
        &self,
        stream: &handles::Stream,
        visit: impl FnOnce(&mut Recording, &CapturePoint<'_>) -> Result<T>,
    ) -> Result<T> {
        let visited = stream.at_capture_point(|point| {
            if point.id() == self.id {
                self.with(|recording| visit(recording, point))?
            } else {
                Err(ended())
            }
        });
        visited?.ok_or_else(ended)
    }

    pub(crate) fn expect_member(&self, stream: &handles::Stream) -> Result<()> {
        self.at(stream, |_, _| Ok(()))
    }

    /// Fails the capture with this outcome if it is an error.
    pub(crate) fn failing_on<T>(&self, outcome: Result<T>) -> Result<T> {
        if let Err(error) = &outcome
            && error.kind() != ErrorKind::Forked
        {
            let _ =
                self.with(|recording| _ = recording.failure.get_or_insert_with(|| error.clone()));
        }
        outcome
    }

    /// An event for the work that `stream` has in this capture so far.
    pub(crate) fn mark(&self, stream: &handles::Stream) -> Result<handles::Event> {
        let event = handles::Event::new(&self.context)?;
        self.expect_member(stream)?;
        self.with(|recording| recording.events.push(event.clone()))?;
        stream.record(&event).map(|()| event)
    }

    /// Makes `stream` part of this capture, behind a [`mark`](Self::mark).
    pub(crate) fn follow(&self, stream: &handles::Stream, mark: &handles::Event) -> Result<()> {
        self.with(|recording| recording.streams.push(stream.clone()))?;
        stream.wait_for(mark)
    }

    pub(crate) fn submit(
        &self,
        stream: &handles::Stream,
        mut operation: OperationBox,
    ) -> Result<Node> {
        if let Action::Kernel(kernel) = &mut operation.action {
            kernel.inherit(Priority(stream.priority()));
        }
        let version = operation.into_version();
        let submit = || {
            let node = self.at(stream, |recording, point| {
                recording.append(point, |graph, root, place| {
                    graph.add(root, place, version.clone()).map_err(|(error, _)| error)
                })
            })?;
            if let Action::Record(event) = version.action {
                let stand_in = self.mark(stream)?;
                self.with(|recording| {
                    _ = recording.stand_ins.insert(EventId::of(event.0), stand_in)
                })?;
            }
            Ok(node)
        };
        self.failing_on(submit().map_err(|error| version.blame(error, "capture")))
    }
}

fn sessions(context: &handles::Context) -> Result<Vec<Arc<Session>>> {
    // A forked child must not touch the lock.
    context
        .enter(|_| Ok(lock(&SESSIONS).iter().filter(|s| s.context == *context).cloned().collect()))
}

/// If a capture has recorded `event`, makes `stream` go on from there and returns true.
pub(crate) fn follow(stream: &handles::Stream, event: EventId) -> Result<bool> {
    let blame = |error: Error| error.reporting("wait for an event");
    for session in sessions(stream.context()).map_err(blame)?.iter().rev() {
        let latest = |r: &mut Recording| r.stand_ins.get(&event).cloned();
        if let Ok(Some(stand_in)) = session.with(latest) {
            return session
                .failing_on(session.follow(stream, &stand_in).map_err(blame))
                .map(|()| true);
        }
    }
    Ok(false)
}

/// Refuses an event that this thread has recorded in a capture under way. The driver knows only the
/// record before that one.
pub(crate) fn expect_not_captured(event: &handles::Event) -> Result<()> {
    if !event.context().has_captures() {
        return Ok(());
    }
    let has_it = |r: &mut Recording| r.stand_ins.contains_key(&EventId::of(event.as_raw()));
    let mut ours = sessions(event.context())?;
    ours.retain(|session| session.thread == thread::current().id());
    if ours.iter().any(|session| session.with(has_it).unwrap_or(false)) {
        let cause =
            "it is recorded in a capture, whose work does not run; wait for it after a launch";
        return Err(Error::new(ErrorKind::Capturing, cause).reporting("wait for an event"));
    }
    Ok(())
}

/// Makes `stream` [follow] the event if `operation` is a wait, whose node alone would not wait for
/// a record in the same launch.
pub(crate) fn follow_if_wait(stream: &handles::Stream, operation: &OperationData) -> Result<()> {
    if let Action::Wait(event) = operation.action {
        follow(stream, EventId::of(event.0))?;
    }
    Ok(())
}

/// The capture of ours that takes `operation` from `stream`, if there is one. A wait can bring the
/// stream into it.
pub(crate) fn session_for(
    stream: &handles::Stream,
    operation: &OperationData,
) -> Result<Option<Arc<Session>>> {
    follow_if_wait(stream, operation)?;
    session_of(stream).map_err(|error| operation.blame(error, "capture"))
}

/// The capture of ours that `stream` is part of, if there is one.
pub(super) fn session_of(stream: &handles::Stream) -> Result<Option<Arc<Session>>> {
    let Some(id) = stream.at_capture_point(|point| Ok(point.id()))? else { return Ok(None) };
    Ok(sessions(stream.context())?.into_iter().find(|session| session.id == id))
}
