//! What probes tell apart: the steps, and the nodes of imported blocks.

use std::{fmt, sync::Arc};

use cuda_handles::{Result, readable_name};

use crate::{
    compile::Expanded,
    device::context::Context,
    flow::Description,
    op::{Action, NodeParams},
    program::{NodeId, Op},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Site {
    pub(crate) step: usize,
    /// Its number within the step, if that is an imported block.
    pub(crate) part: Option<usize>,
    /// The step's.
    pub(crate) label: Option<Arc<str>>,
    /// The name of its kernel, or else what it does.
    pub(crate) work: String,
}

impl Site {
    pub(crate) fn of(
        context: &Context,
        all: &Expanded<'_>,
        step: usize,
        node: NodeId,
    ) -> Result<Self> {
        let work = match all.work[node.0].operation().map(|it| (it, &it.action)) {
            None => "a block".into(),
            Some((_, Action::Copy(_))) => "a copy".into(),
            Some((_, Action::Fill(_))) => "a fill".into(),
            Some((_, Action::Kernel(kernel))) if kernel.is_builtin => "a copy".into(),
            Some((data, action)) => match data.describe(context.handle())? {
                NodeParams::Kernel(kernel) => readable_name(&kernel.name).into(),
                _ => action.to_string(),
            },
        };
        Ok(Self { step, part: None, label: all.label_of(node).cloned(), work })
    }

    /// Its label, if it has one, and its work.
    pub(crate) fn name(&self) -> String {
        self.label
            .as_ref()
            .map_or_else(|| self.work.clone(), |label| format!("{label}: {}", self.work))
    }
}

/// Such as ``node 3 of step 2 `mlp` ``.
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.part.map_or(Ok(()), |part| write!(f, "node {part} of "))?;
        write!(f, "step {}", self.step)?;
        self.label.as_ref().map_or(Ok(()), |label| write!(f, " `{label}`"))
    }
}

/// Each node of a program that runs work of the caller's, with its site. A step of a resumed loop
/// has several.
pub(crate) fn sites(description: &Description, all: &Expanded<'_>) -> Result<Vec<(NodeId, Site)>> {
    let (program, mut sites) = (&*all.program, Vec::new());
    let mut is_part = vec![false; program.nodes.len()];
    for id in program.ids() {
        let site = |step, node| Site::of(&description.context, all, step, node);
        match program[id].op {
            Op::Step(step) if !is_part[id.0] && description.is_given(step) => {
                sites.push((id, site(step.0, id)?))
            }
            // Its parts come after all other nodes.
            Op::Imported(step) => {
                let label = all.label_of(id);
                for (part, &node) in program[id].bodies[0].iter().enumerate() {
                    is_part[node.0] = true;
                    sites.push((
                        node,
                        Site { part: Some(part), label: label.cloned(), ..site(step.0, node)? },
                    ));
                }
            }
            _ => {}
        }
    }
    Ok(sites)
}
