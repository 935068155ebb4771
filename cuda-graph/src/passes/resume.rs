//! What is left of a program from a label on.

use crate::program::{Label, NodeId, Op, Program, Region};

/// A program that does what `source` does from `label` on, if it has that label. It nests no
/// deeper. A loop around the label shares nodes with the rest of its pass, until the result is
/// lowered.
pub(crate) fn rest(source: &Program, label: Label) -> Option<Program> {
    let mut rest = source.clone();
    rest.root = of_region(source, &source.root, label, &mut rest)?;
    Some(rest)
}

fn of_region(
    source: &Program,
    region: &[NodeId],
    label: Label,
    out: &mut Program,
) -> Option<Region> {
    region.iter().enumerate().find_map(|(index, &node)| {
        let mut rest = of_node(source, node, label, out)?;
        rest.extend_from_slice(&region[index + 1..]);
        Some(rest)
    })
}

fn of_node(source: &Program, id: NodeId, label: Label, out: &mut Program) -> Option<Region> {
    let node = &source[id];
    if node.op.label() == Some(label) {
        return Some(vec![id]);
    }
    let mut inner = node.bodies.iter().find_map(|body| of_region(source, body, label, out))?;
    match node.op {
        Op::Checkpoint(checkpoint) => inner = vec![out.add(Op::Inside(checkpoint), vec![inner])],
        Op::While(it) | Op::DoWhile(it) => {
            inner.push(out.add(Op::Continue(it), node.bodies.clone()));
        }
        _ => {}
    }
    Some(inner)
}
