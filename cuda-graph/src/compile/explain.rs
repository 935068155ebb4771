//! Words for why an edge is there.

use cuda_handles::AccessMode;

use super::work::Work;
use crate::{
    passes::summary,
    program::{Cause, Conflict, Dependency, NodeId, Program, Resource},
};

/// Of an edge to the node `to`. `name` gives that of a scratch buffer, an input or an output.
pub(crate) fn explain(
    (program, work): (&Program, &[&Work]),
    (Dependency { from, cause }, to): (Dependency, NodeId),
    name: impl Fn(Resource) -> Option<String>,
) -> String {
    let accesses = |node: NodeId| &work[node.0].accesses;
    let conflict = || summary(program, from, &accesses).conflict(&summary(program, to, &accesses));
    match cause {
        Cause::Given => return "given".into(),
        Cause::InOrder => return "not optimized".into(),
        Cause::NextPass => return "next pass".into(),
        Cause::Programmatic => return "the library's own programmatic edge".into(),
        Cause::Accesses | Cause::Width => {}
    }
    let [first, second] = match conflict() {
        Some(Conflict::Overlap(both)) => both,
        Some(Conflict::Barrier) => return "barrier".into(),
        None if cause == Cause::Width => return "limit on branches".into(),
        None => return "needed by earlier values".into(),
    };
    let verb = |mode| if mode == AccessMode::Read { "read" } else { "write" };
    let what = match first.resource {
        Resource::Memory => format!("{:#x}", first.start.max(second.start)),
        Resource::Globals(_) => "a module's variables".into(),
        own => name(own).map_or("scratch memory".into(), |name| format!("`{name}`")),
    };
    format!("{} after {} of {what}", verb(second.mode), verb(first.mode))
}
