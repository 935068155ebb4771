//! Runs the lanes of a warp, together wherever they are at the same instruction.
//!
//! Lanes that part become groups. The group that is deepest in calls, and then earliest in the code, runs first, so
//! groups meet again where their paths join. One that polls pauses, and lets the others go on.

use std::{
    cmp::Reverse,
    sync::atomic::{Ordering::SeqCst, fence},
    time::{Duration, Instant},
};

use cuda_sys::CUresult;

use super::{
    Grid,
    calls::Thread,
    fault::{Fault, Faults},
    segments::Segments,
};
use crate::ptx::code::*;

/// How many stretches of straight code a warp runs before the next has a turn.
const STRETCHES_PER_TURN: usize = 4096;
/// How many loads a loop may poll with before it pauses.
const POLLS_PER_TURN: u32 = 32;
/// As on a GPU.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

const UNSUPPORTED: &str =
    "has a statement that the simulator cannot run, so give it a body with `define_kernel`";

/// What a warp sees of its block and its launch.
pub(super) struct Scope<'a, 'grid> {
    pub(super) grid: &'a mut Grid<'grid>,
    pub(super) shared: &'a mut Segments,
    pub(super) block: [u32; 3],
}

/// A group that waits is still at the instruction that it waits in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Ready,
    Paused,
    AtCollective,
    AtBarrier,
    /// With its whole warp, which the barrier has counted.
    Counted,
}

#[derive(Clone, Copy)]
pub(super) struct Group {
    pub(super) mask: Mask,
    pub(super) position: usize,
    /// How many calls its lanes are in.
    pub(super) depth: usize,
    pub(super) state: State,
}

impl Group {
    pub(super) fn at(self, position: usize) -> Self {
        Self { position, state: State::Ready, ..self }
    }

    pub(super) fn next(self) -> Self {
        self.at(self.position + 1)
    }
}

pub(super) struct Warp {
    /// In its block.
    pub(super) index: usize,
    pub(super) registers: Vec<Lanes>,
    pub(super) threads: [Thread; WARP],
    /// Each lane that has not ended is in one, unless it is running.
    pub(super) groups: Vec<Group>,
    /// Of the running instruction.
    pub(super) position: usize,
    pub(super) polls: u32,
    wakes_at: Option<Instant>,
}

impl Warp {
    pub(super) fn new(kernel: &Kernel, index: usize) -> Self {
        let spare = kernel.spare_registers.lock().ok().and_then(|mut spare| spare.pop());
        let registers = spare.unwrap_or_else(|| {
            let mut registers = vec![[0; WARP]; kernel.registers];
            kernel.constants.iter().for_each(|(&value, &at)| registers[at] = [value; WARP]);
            registers
        });
        let (threads, groups) = Default::default();
        Self { index, registers, threads, groups, position: 0, polls: 0, wakes_at: None }
    }

    pub(super) fn start(&mut self, kernel: &Kernel, lanes: usize) {
        let mask = Mask::MAX >> (WARP - lanes);
        self.groups.push(Group {
            mask,
            position: kernel.entry.start,
            depth: 0,
            state: State::Ready,
        });
        (self.registers[FRAME], self.polls) = ([segment_address(0); WARP], 0);
        self.threads[..lanes].iter_mut().for_each(|thread| thread.start(&kernel.entry));
    }

    pub(super) fn has(&self, state: State) -> bool {
        self.groups.iter().any(|group| group.state == state)
    }

    pub(super) fn fault(
        &self,
        lane: usize,
        code: CUresult,
        what: impl Into<Option<String>>,
    ) -> Box<Fault> {
        let (thread, position) = (self.index * WARP + lane, self.position);
        Box::new(Fault { code, what: what.into(), thread, position })
    }

    pub(super) fn add(&mut self, new: Group) {
        let place = |it: &Group| (it.position, it.depth, it.state);
        match self.groups.iter_mut().find(|group| place(group) == place(&new)) {
            Some(group) => group.mask |= new.mask,
            None => self.groups.extend(Some(new).filter(|new| new.mask != 0)),
        }
    }

    /// Runs until each lane has ended, waits or has paused, or else for one turn.
    pub(super) fn run(&mut self, scope: &mut Scope<'_, '_>) -> Faults {
        self.wakes_at.take_if(|time| *time <= Instant::now());
        if self.wakes_at.is_none() {
            while let Some(index) = self.groups.iter().position(|it| it.state == State::Paused) {
                let group = self.groups.swap_remove(index);
                self.add(group.at(group.position));
            }
        }
        for _ in 0..STRETCHES_PER_TURN {
            let ready = self.groups.iter().enumerate().filter(|(_, it)| it.state == State::Ready);
            let Some((index, _)) = ready.min_by_key(|(_, it)| (Reverse(it.depth), it.position))
            else {
                break;
            };
            let group = self.groups.swap_remove(index);
            self.run_stretch(scope, group)?;
            if self.has(State::AtCollective) {
                self.finish_collectives(scope.grid.kernel)?;
            }
        }
        Ok(())
    }

    /// Runs a group until its flow changes, or it comes to where another is.
    fn run_stretch(&mut self, scope: &mut Scope<'_, '_>, group: Group) -> Faults {
        let kernel = scope.grid.kernel;
        let peers =
            self.groups.iter().filter(|it| it.state == State::Ready && it.depth == group.depth);
        let end = peers.map(|it| it.position).min().unwrap_or(usize::MAX);
        for position in group.position..end {
            let Instruction { op, guard, .. } = &kernel.code[position];
            let mask = match *guard {
                Some((predicate, value)) => {
                    let predicate = &self.registers[predicate];
                    let set = lanes_where(|lane| predicate[lane] & 1 == 1);
                    group.mask & if value { set } else { !set }
                }
                None => group.mask,
            };
            self.position = position;
            match op {
                _ if mask == 0 => {}
                Op::Compute(compute) => compute(&mut self.registers, mask),
                &Op::Special(to, special) => self.special(scope, to, special, mask),
                &Op::Argument(to, ty, offset) => {
                    let mut bytes = [0; 8];
                    bytes[..ty.bytes()]
                        .copy_from_slice(&scope.grid.launch.args[offset..][..ty.bytes()]);
                    self.set(to, mask, |_| ty.extend(u64::from_le_bytes(bytes)));
                }
                Op::Load(access, to) => self.load(scope, access, to, mask)?,
                Op::Store(access, from) => self.store(scope, access, from, mask)?,
                &Op::Atomic { ref access, to, operands: [a, b], ref update } => {
                    self.atomic(scope, access, [to, a, b], update, mask)?
                }
                Op::Fence => {
                    scope.grid.global.declare();
                    fence(SeqCst);
                }
                Op::Control(control) => {
                    self.add(Group { mask: group.mask & !mask, ..group.at(position + 1) });
                    return self.control(scope, control, Group { mask, ..group.at(position) });
                }
            }
        }
        self.add(group.at(end));
        Ok(())
    }

    pub(super) fn set(&mut self, to: Register, mask: Mask, value: impl Fn(usize) -> u64) {
        let to = &mut self.registers[to];
        match mask {
            Mask::MAX => (0..WARP).for_each(|lane| to[lane] = value(lane)),
            _ => lanes(mask).for_each(|lane| to[lane] = value(lane)),
        }
    }

    fn jump(&mut self, group: Group, position: usize) {
        let pauses = position <= group.position && self.polls >= POLLS_PER_TURN;
        if pauses {
            self.polls = 0;
        }
        self.add(Group {
            state: if pauses { State::Paused } else { State::Ready },
            ..group.at(position)
        });
    }

    fn control(&mut self, scope: &mut Scope<'_, '_>, control: &Control, group: Group) -> Faults {
        let (kernel, first) = (scope.grid.kernel, group.mask.trailing_zeros() as usize);
        match control {
            &Control::Branch(label) => self.jump(group, kernel.labels[label]),
            Control::Switch(index, labels) => {
                for lane in lanes(group.mask) {
                    let index = self.registers[*index][lane] as u32;
                    let Some(&label) = labels.get(index as usize) else {
                        let what = format!("branches to target {index} of {}", labels.len());
                        return Err(self.fault(lane, CUresult::CUDA_ERROR_INVALID_PC, what));
                    };
                    self.jump(Group { mask: 1 << lane, ..group }, kernel.labels[label]);
                }
            }
            Control::Call(call) => self.call(scope, call, group)?,
            Control::Return if group.depth > 0 => self.leave(kernel, group),
            Control::Return | Control::Exit => {}
            Control::Trap => {
                return Err(self.fault(first, CUresult::CUDA_ERROR_LAUNCH_FAILED, None));
            }
            &Control::Sleep(time) => {
                let time = Duration::from_nanos((self.registers[time][first] as u32).into());
                self.wakes_at = Some(Instant::now() + time.min(LONGEST_SLEEP));
                self.add(Group { state: State::Paused, ..group.next() });
            }
            Control::Barrier(_) => self.add(Group { state: State::AtBarrier, ..group }),
            Control::Collective(_) => self.add(Group { state: State::AtCollective, ..group }),
            Control::Unsupported => {
                return Err(self.fault(
                    first,
                    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
                    UNSUPPORTED.to_owned(),
                ));
            }
        }
        Ok(())
    }
}
