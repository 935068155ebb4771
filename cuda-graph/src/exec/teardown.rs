//! How a dropped executable lets go of its owners without waiting for the device.
//!
//! The driver can wait for the device, and stop every thread's launches meanwhile, to destroy an
//! executable that is not a plain chain. So that is put off until the context is idle. The owners
//! must not wait so long: a whole update, which never waits, takes them out. Its source is a blank,
//! with the same nodes and edges but nothing of the program's.

use cuda_handles::{self as handles, Result, Teardown};

use crate::{
    context::Context,
    graph::{Edges, Graph, Node, NodeIndex, Record},
    op::{self, Shape},
};

pub(super) fn plan(context: &Context, records: &[Record]) -> Teardown {
    let follows_the_last = |record: &Record| {
        record.after[..] == *record.name.index.0.checked_sub(1).map(NodeIndex).as_slice()
    };
    if records.iter().all(follows_the_last) {
        return Teardown::AtOnce;
    }
    let nodes: Vec<_> = records.iter().map(|record| (record.shape, record.after.clone())).collect();
    let context = context.clone();
    Teardown::Blanked(Box::new(move || blank(&context, &nodes)))
}

fn blank(context: &Context, nodes: &[(Shape, Edges)]) -> Result<handles::Graph> {
    let (mut graph, mut added) = (Graph::new(context)?, Vec::<Node>::new());
    for (shape, after) in nodes {
        let after: Vec<_> = after.iter().map(|index| &added[index.0]).collect();
        added.push(graph.add(op::blank(context, *shape)?, &after)?);
    }
    Ok(graph.handle)
}
