//! Gives each launch slots for its outputs that no earlier launch's reader holds.

use std::mem;

use cuda_handles::Result;

use super::{Replay, running::Due};
use crate::{
    op::Operation,
    program::{NodeId, Op},
    stream::Stream,
};

impl Replay {
    /// Moves each output off a slot whose results have yet to be read. Its contents move too if the
    /// next launch may leave it unwritten, as one that `is_partial` may leave any. For such a one,
    /// `stream` already [follows](Self::follow_launches) the launches so far.
    #[inline]
    pub(super) fn free_outputs(&mut self, stream: &Stream, is_partial: bool) -> Result<()> {
        let mut follows = is_partial;
        for index in 0..self.rings.len() {
            let Self { rings, description: plan, running, variants, .. } = self;
            let (ring, ring_plan) = (&mut rings[index], &plan.rings[index]);
            let free = ring.sweep(plan.slots, |slot| {
                variants.superseded(running).for_each(|it| it.supersede(&slot.owner));
            });
            let free = free.unwrap_or(ring.slots.len());
            if free == ring.current {
                continue;
            }
            if free == ring.slots.len() {
                ring.slots.push(ring_plan.new_slot(&plan.context)?);
                variants.superseded(running).for_each(|it| it.hold(&ring.slots[free].owner));
            }
            if is_partial || self.may_skip(index) {
                if !mem::replace(&mut follows, true) {
                    self.follow_launches(stream)?;
                }
                self.carry(index, free, stream)?;
            }
            self.turn_to(index, free, if is_partial { Due::BeforeLaunch } else { Due::Now })?;
        }
        Ok(())
    }

    /// Whether a step that uses the output with this ring is skipped, or can be by a loop, a branch
    /// or a yield.
    fn may_skip(&self, ring: usize) -> bool {
        let (parameter, ordered) = (self.description.rings[ring].parameter, &self.running.ordered);
        let is_conditional = |node: NodeId| matches!(ordered.program[node].op, Op::Conditional(..));
        self.users.of(parameter).iter().any(|&node| {
            self.running.work[node.0].is_idle() || ordered.schedule.path(node).any(is_conditional)
        })
    }

    /// Copies a ring's bound slot to another before the next launch, on a stream that follows the
    /// earlier ones.
    fn carry(&mut self, ring: usize, to: usize, stream: &Stream) -> Result<()> {
        let (copy, ring) = (self.description.rings[ring].copy, &self.rings[ring]);
        self.submit_before_launch(copy(ring.bound(), &ring.slots[to])?.into(), stream)
    }

    /// The next launch that is queued follows `operation`, even if the one that it is meant for
    /// fails.
    pub(super) fn submit_before_launch(
        &mut self,
        operation: Operation,
        stream: &Stream,
    ) -> Result<()> {
        stream.submit(operation)?;
        self.variants.latest = Some(stream.handle().launches());
        Ok(())
    }

    /// Makes later work on `stream` follow the replay's launches so far.
    pub(super) fn follow_launches(&self, stream: &Stream) -> Result<()> {
        self.description
            .context
            .handle()
            .expect_same(stream.handle().context().id(), "the stream")?;
        let earlier = self.variants.latest.clone().unwrap_or_else(|| self.running.exec.launches());
        stream.handle().follow(&earlier)
    }
}
