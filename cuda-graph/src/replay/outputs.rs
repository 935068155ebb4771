//! Gives each launch slots for its outputs that no earlier launch's reader holds.

use std::mem;

use cuda_handles::Result;

use super::Replay;
use crate::stream::Stream;

impl Replay {
    /// Moves each output off a slot whose results have yet to be read. Its contents move too if the next launch
    /// may leave it unwritten, as one that `is_partial` may leave any. For such a one, `stream` already
    /// [follows](Self::follow_launches) the launches so far.
    #[inline]
    pub(super) fn free_outputs(&mut self, stream: &Stream, is_partial: bool) -> Result<()> {
        let mut follows = is_partial;
        for index in 0..self.rings.len() {
            let Self { rings, plan, running, followers, .. } = self;
            let (ring, ring_plan) = (&mut rings[index], &plan.rings[index]);
            let free = ring.sweep(plan.slots, |slot| {
                followers.ledgers(running).for_each(|ledger| ledger.supersede(&slot.owner));
            });
            let free = free.unwrap_or(ring.slots.len());
            if free == ring.current {
                continue;
            }
            if free == ring.slots.len() {
                ring.slots.push(ring_plan.new_slot(&plan.context)?);
                followers.ledgers(running).for_each(|ledger| ledger.hold(&ring.slots[free].owner));
            }
            if is_partial || self.may_skip(index) {
                if !mem::replace(&mut follows, true) {
                    self.follow_launches(stream)?;
                }
                self.carry(index, free, stream)?;
            }
            self.turn_to(index, free)?;
        }
        Ok(())
    }

    /// Whether a loop, a branch or a yield can skip a step that uses the program's output with this ring.
    fn may_skip(&self, ring: usize) -> bool {
        let (parameter, steps) = (self.plan.rings[ring].parameter, &self.plan.wiring.steps);
        self.plan.program.is_some()
            && self.status_output().is_none_or(|status| status.0.index.0 != parameter.0)
            && self.users.of(parameter).iter().any(|step| steps[step.0].within.is_some())
    }

    /// Copies a ring's bound slot to another before the next launch, on a stream that follows the earlier ones.
    fn carry(&mut self, ring: usize, to: usize, stream: &Stream) -> Result<()> {
        let (copy, ring) = (self.plan.rings[ring].copy, &self.rings[ring]);
        stream.submit(copy(ring.bound(), &ring.slots[to])?)?;
        // The next launch must follow the copy, even if this one fails.
        self.followers.latest = Some(stream.handle().launches());
        Ok(())
    }

    /// Makes later work on `stream` follow the replay's launches so far.
    pub(super) fn follow_launches(&self, stream: &Stream) -> Result<()> {
        self.plan.context.handle().expect_same(stream.handle().context().id(), "the stream")?;
        let earlier = self.followers.latest.clone().unwrap_or_else(|| self.running.exec.launches());
        stream.handle().follow(&earlier)
    }
}
