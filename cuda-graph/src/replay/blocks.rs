//! What has become of a replay's captured blocks, and whether their pointers still hold.

use std::sync::Arc;

use cuda_handles::{Error, ErrorKind, Result};

use super::Replay;
use crate::{
    compile::{Block, NotImported},
    program::Op,
};

/// Whether one [block](crate::blocks) of a replay was imported, from [`Replay::blocks`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BlockReport {
    /// Its number among the steps, which is the 3 of `s3` in [`Replay::to_text`].
    pub step: usize,
    /// The label that it was given.
    pub label: Arc<str>,
    /// Why it was not imported, or `None` if its nodes are the replay's own.
    pub not_imported: Option<NotImported>,
}

impl Replay {
    /// Each block and each graph that is a step, with the number of that.
    fn block_steps(&self) -> impl Iterator<Item = (usize, &Block)> {
        let nodes = self.running.ordered.program.nodes.iter().zip(&self.running.work);
        nodes.filter_map(|(node, work)| match node.op {
            Op::Step(step) => Some((step.0, &**work.block()?)),
            _ => None,
        })
    }

    /// Says of each [block](crate::blocks) whether it is imported, and if not, why.
    /// [`explain`](Self::explain) prints the same.
    pub fn blocks(&self) -> Vec<BlockReport> {
        let captured = self
            .block_steps()
            .filter(|(_, it)| it.imported().is_some() || it.not_imported.is_some());
        let report = |(step, block): (usize, &Block)| BlockReport {
            step,
            label: block.label.clone().unwrap_or_default(),
            not_imported: block.not_imported.clone(),
        };
        captured.map(report).collect()
    }

    /// Checks that each allocation which a block pointed into when it was recorded is still there.
    ///
    /// A model that you keep alive can still replace one of its buffers, and the graph then names
    /// freed memory. This finds that before a launch does. It asks the driver once for each
    /// allocation, and waits for nothing.
    ///
    /// The arguments of another library's kernels have no types, so each aligned word of them that
    /// was an address at the recording counts as a pointer.
    ///
    /// # Errors
    /// [`Unowned`](ErrorKind::Unowned), with the step and its node, for an allocation that has been
    /// freed. That holds even if another allocation has its addresses now.
    pub fn check_pointers(&self) -> Result<()> {
        let checked = self.context().handle().enter(|driver| {
            for (step, block) in self.block_steps() {
                if let Some(freed) = block.pointees.find_freed(driver)? {
                    let (start, bytes) = (freed.addresses.start, freed.addresses.end - freed.addresses.start);
                    let cause = format!(
                        "node {} of step {step}, {}, points into {bytes} bytes at {start:#x} that have been freed",
                        freed.node,
                        block.name()
                    );
                    return Err(Error::new(ErrorKind::Unowned, cause)
                        .with_label(block.label.as_deref())
                        .advising("keep that memory alive, make it a parameter, or build the replay again"));
                }
            }
            Ok(())
        });
        checked.map_err(|error| error.reporting("pass the check of a replay's pointers"))
    }
}
