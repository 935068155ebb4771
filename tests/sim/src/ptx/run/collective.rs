//! Shuffles, votes, matches and reductions within a warp.
//!
//! Each lane waits until all the members that it names, and that have not ended, wait in the same kind of
//! instruction with the same members. They need not be at the same one.

use std::mem;

use cuda_sys::CUresult;

use super::{
    fault::Faults,
    warp::{Group, State, Warp},
};
use crate::{memory::JUNK, ptx::code::*};

/// The lane that a shuffle reads, if that is within its bounds.
fn partner(kind: CollectiveKind, lane: usize, [step, bounds]: [u64; 2]) -> Option<usize> {
    let (step, segment) = (step as usize % WARP, (bounds >> 8) as usize % WARP);
    let (first, limit) = (lane & segment, lane & segment | (bounds as usize % WARP) & !segment);
    match kind {
        CollectiveKind::Up => lane.checked_sub(step).filter(|&it| it >= limit),
        CollectiveKind::Down => Some(lane + step).filter(|&it| it <= limit),
        CollectiveKind::Butterfly => Some(lane ^ step).filter(|&it| it <= limit),
        _ => Some(first | step & !segment).filter(|&it| it <= limit),
    }
}

/// One lane's result and predicate.
#[inline]
fn outcome(
    it: &Collective,
    lane: usize,
    route: [u64; 2],
    members: Mask,
    values: &Lanes,
) -> (u64, bool) {
    use CollectiveKind::*;
    let all = || lanes(members).map(|lane| values[lane]);
    let having = |value| members & lanes_where(|lane| values[lane] == value);
    let value = match it.kind {
        Sync => 0,
        Up | Down | Butterfly | Index => {
            let partner = partner(it.kind, lane, route);
            return (values[partner.unwrap_or(lane)], partner.is_some());
        }
        All => (having(0) == 0).into(),
        Any => (having(1) != 0).into(),
        Uniform => (having(values[lane]) == members).into(),
        Ballot => having(1).into(),
        MatchAny => having(values[lane]).into(),
        MatchAll if having(values[lane]) == members => return (members.into(), true),
        MatchAll => 0,
        Add => all().fold(0, u64::wrapping_add),
        Min => all().min_by_key(|&value| it.ty.rank(value)).unwrap_or(0),
        Max => all().max_by_key(|&value| it.ty.rank(value)).unwrap_or(0),
        And => all().fold(u64::MAX, |a, b| a & b),
        Or => all().fold(0, |a, b| a | b),
        Xor => all().fold(0, |a, b| a ^ b),
    };
    (value, false)
}

fn collective_of<'a>(kernel: &'a Kernel, group: &Group) -> Option<&'a Collective> {
    match (&kernel.code[group.position].op, group.state) {
        (Op::Control(Control::Collective(it)), State::AtCollective) => Some(it),
        _ => None,
    }
}

impl Warp {
    /// Lets each set of members that is complete go on.
    pub(super) fn finish_collectives(&mut self, kernel: &Kernel) -> Faults {
        // What a lane that takes no part gives to a shuffle is undefined.
        let mut values = [u64::from_ne_bytes([JUNK; 8]); WARP];
        let mut wishes = [(CollectiveKind::Sync, 0); WARP];
        let (mut alive, mut waiting, mut complete) = (0, 0, 0);
        for group in &self.groups {
            alive |= group.mask;
            let Some(it) = collective_of(kernel, group) else { continue };
            waiting |= group.mask;
            for lane in lanes(group.mask) {
                let members = self.registers[it.members][lane] as Mask;
                if members >> lane & 1 == 0 {
                    self.position = group.position;
                    let what = format!(
                        "runs a warp's instruction in a lane that its mask {members:#x} lacks"
                    );
                    return Err(self.fault(lane, CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION, what));
                }
                values[lane] = self.registers[it.value][lane] & it.ty.mask();
                wishes[lane] = (it.kind, members);
            }
        }
        while let Some(first) = lanes(waiting).next() {
            let alike = waiting & lanes_where(|lane| wishes[lane] == wishes[first]);
            complete |= if wishes[first].1 & alive == alike { alike } else { 0 };
            waiting &= !alike;
        }
        if complete == 0 {
            return Ok(());
        }
        for group in mem::take(&mut self.groups) {
            self.add(Group { mask: group.mask & !complete, ..group });
            let Some(it) = collective_of(kernel, &group) else { continue };
            for lane in lanes(group.mask & complete) {
                let route = it.route.map(|register| self.registers[register][lane]);
                let (value, predicate) = outcome(it, lane, route, wishes[lane].1 & alive, &values);
                self.registers[it.to[0]][lane] = value;
                self.registers[it.to[1]][lane] = predicate.into();
            }
            self.add(Group { mask: group.mask & complete, ..group.next() });
        }
        Ok(())
    }
}
