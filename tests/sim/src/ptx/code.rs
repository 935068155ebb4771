//! A decoded kernel, and the addresses that it uses.
//!
//! Each operand is a register, even a constant. A statement of PTX becomes one instruction or a few.

use std::{
    collections::HashMap,
    iter,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::number::Type;

pub(super) const WARP: usize = 32;

/// A register's value in each lane of a warp.
pub(super) type Lanes = [u64; WARP];
/// A set of lanes.
pub(super) type Mask = u32;
pub(super) type Register = usize;

/// Holds the local address of the running function's parameters. Its local variables are in the next segment.
pub(super) const FRAME: Register = 0;
pub(super) const CARRY: Register = 1;
/// Takes the results that nothing reads.
pub(super) const SINK: Register = 2;
/// Holds the guard of a statement that has several instructions.
pub(super) const GUARD: Register = 3;
/// Each lasts for one statement.
pub(super) const TEMPORARIES: Range<Register> = 4..16;

/// The generic addresses of what is not global memory. Each window has 32 bits, and no host has such addresses.
pub(super) const SHARED: u64 = 0xF1 << 56;
pub(super) const LOCAL: u64 = 0xF2 << 56;
pub(super) const ARGUMENTS: u64 = 0xF3 << 56;
pub(super) const FUNCTIONS: u64 = 0xF4 << 56;
/// Where the driver gives a cooperative launch the words of its grid's barrier.
pub(super) const WORKSPACE: u64 = 0xF5 << 56;

pub(super) fn window_of(address: u64) -> u64 {
    address >> 32 << 32
}

/// A window is divided into segments, each with one variable or frame in its middle. So an access that misses one
/// does not hit the next.
pub(super) const SEGMENT_STRIDE: u64 = 1 << 20;
pub(super) const MAX_SEGMENT_BYTES: usize = 1 << 19;
pub(super) const MAX_SEGMENTS: usize = 1 << 12;

pub(super) fn segment_address(index: usize) -> u64 {
    index as u64 * SEGMENT_STRIDE + SEGMENT_STRIDE / 2
}

pub(super) fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % WARP);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub(super) fn lanes_where(is_in: impl Fn(usize) -> bool) -> Mask {
    (0..WARP).fold(0, |mask, lane| mask | Mask::from(is_in(lane)) << lane)
}

pub(crate) struct Kernel {
    pub(super) code: Vec<Instruction>,
    /// Where each label is in the code.
    pub(super) labels: Vec<usize>,
    pub(super) registers: usize,
    pub(super) constants: HashMap<u64, Register>,
    pub(super) entry: Function,
    /// Those that it may call, by their indices in the module.
    pub(super) functions: HashMap<usize, Function>,
    /// The name and the size of each shared variable. They follow the segment of dynamic shared memory.
    pub(super) shared: Vec<(String, usize)>,
    pub(super) text: Arc<str>,
    pub(super) files: HashMap<u64, String>,
    pub(super) timeout: Duration,
    /// The registers of warps that have ended. Setting up new ones would take longer than many kernels.
    pub(super) spare_registers: Mutex<Vec<Vec<Lanes>>>,
}

#[derive(Default)]
pub(super) struct Function {
    pub(super) start: usize,
    /// No other function names these, unless they are constants.
    pub(super) registers: Range<Register>,
    /// Within its segment of parameters, which has those of its own calls too.
    pub(super) params: Vec<Range<usize>>,
    pub(super) results: Vec<Range<usize>>,
    pub(super) param_bytes: usize,
    pub(super) local_bytes: usize,
}

/// Where an instruction came from.
#[derive(Clone, Default)]
pub(super) struct Source {
    pub(super) statement: Range<usize>,
    /// The number of a file, and a line in it.
    pub(super) line: Option<(u64, u64)>,
}

pub(super) struct Instruction {
    pub(super) op: Op,
    /// A predicate, and the value that it must have.
    pub(super) guard: Option<(Register, bool)>,
    pub(super) source: Source,
}

/// Works out one lane's result.
pub(super) type Scalar<const N: usize> = Box<dyn Fn([u64; N]) -> u64 + Send + Sync>;
type Compute = Box<dyn Fn(&mut [Lanes], Mask) + Send + Sync>;

pub(super) enum Op {
    Compute(Compute),
    Special(Register, Special),
    /// Loads from a fixed offset in the kernel's arguments, which is known to be in bounds.
    Argument(Register, Type, usize),
    Load(Access, Vec<Register>),
    Store(Access, Vec<Register>),
    /// `update` takes the old value and the two operands.
    Atomic {
        access: Access,
        to: Register,
        operands: [Register; 2],
        update: Scalar<3>,
    },
    Fence,
    Control(Control),
}

/// What may part the lanes that run together, or make them wait.
pub(super) enum Control {
    Branch(usize),
    /// To the label at the register's index.
    Switch(Register, Vec<usize>),
    Call(Call),
    Return,
    Exit,
    Trap,
    Sleep(Register),
    Barrier(Barrier),
    Collective(Collective),
    Unsupported,
}

impl Op {
    pub(super) fn compute<const N: usize>(
        to: Register,
        from: [Register; N],
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Self {
        Self::Compute(Box::new(move |registers, mask| {
            if mask == Mask::MAX {
                let (from, mut results) = (from.map(|it| &registers[it]), [0; WARP]);
                for (lane, result) in results.iter_mut().enumerate() {
                    *result = f(from.map(|it| it[lane]));
                }
                registers[to] = results;
            } else {
                for lane in lanes(mask) {
                    registers[to][lane] = f(from.map(|it| registers[it][lane]));
                }
            }
        }))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Space {
    Generic,
    /// Or constant.
    Global,
    Shared,
    Local,
    /// The kernel's arguments, or else local memory, where a function's are.
    Param,
}

#[derive(Clone, Copy)]
pub(super) struct Access {
    pub(super) space: Space,
    pub(super) base: Register,
    pub(super) offset: u64,
    /// Of each element.
    pub(super) ty: Type,
    /// Whether it is the kind of load with which a thread waits for another.
    pub(super) may_poll: bool,
}

/// Those that have axes hold the index of one.
#[derive(Clone, Copy)]
pub(super) enum Special {
    Thread(usize),
    Threads(usize),
    Block(usize),
    Blocks(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    BlocksInCluster(usize),
    RankInCluster,
    RanksInCluster,
    Lane,
    Warp,
    Multiprocessor,
    /// Whether it has the lanes below the reader's, the reader's own, and those above.
    LaneMask([bool; 3]),
    ActiveMask,
    DynamicSharedBytes,
    /// The address of the workspace or else zero, shifted right by so many bits.
    Workspace(u32),
    /// Nanoseconds, shifted right by so many bits.
    Time(u32),
}

pub(super) enum Callee {
    Function(usize),
    Pointer(Register),
    SetConditional,
    Print,
    FailAssertion,
}

pub(super) struct Call {
    pub(super) callee: Callee,
    /// Within the caller's segment of parameters.
    pub(super) args: Vec<Range<usize>>,
    pub(super) results: Vec<Range<usize>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BarrierKind {
    Arrive,
    Sync,
    Count,
    All,
    Any,
}

pub(super) struct Barrier {
    pub(super) kind: BarrierKind,
    pub(super) id: Register,
    /// How many threads it waits for, if not for the whole block.
    pub(super) threads: Option<Register>,
    pub(super) vote: Register,
    pub(super) to: Register,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CollectiveKind {
    Sync,
    Up,
    Down,
    Butterfly,
    Index,
    All,
    Any,
    Uniform,
    Ballot,
    MatchAny,
    MatchAll,
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
}

/// What some lanes of a warp do together.
pub(super) struct Collective {
    pub(super) kind: CollectiveKind,
    pub(super) members: Register,
    pub(super) value: Register,
    pub(super) ty: Type,
    /// Of a shuffle: the lane or the distance, and the bounds.
    pub(super) route: [Register; 2],
    /// The result, and a predicate.
    pub(super) to: [Register; 2],
}
