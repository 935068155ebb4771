//! The launches of the helper kernels in `kernels/flow.cu`.
#![allow(unsafe_code)]

use std::array;

use cuda_handles::{Result, sys::CUdeviceptr};

use super::decision::{Decision, Outcomes, Term};
use crate::{
    base::{
        grid::Grid,
        id::{ConditionIndex, GraphId},
    },
    device::context::Context,
    memory::buffer::{DeviceBuffer, PinnedBuffer, SharedWords},
    op::{
        Action, Arg, Condition, ConstPtr, DevicePtr, Field, Kernel, Launch, Operation,
        OperationData, Packer, Struct,
    },
    program::{
        Flag, Helper, MAX_SETTERS, MAX_TESTS, Rule, Setter, Status, Test, TestPoint, WordId,
    },
};

/// The word of a monitor with which the host cancels a launch. The others are the counts of loops.
pub(crate) const CANCEL: usize = 0;

/// The address of a gate, which is null until [`give_gates`] has one. That relies on where it
/// stands: first among a kernel's parameters, and right behind each condition.
type Gate = u64;
const NO_GATE: Gate = 0;

type Target = Struct<(Condition, Gate)>;
type Tests<const N: usize> = Struct<[Struct<(ConstPtr<u8>, u64)>; N]>;
type Setters<const N: usize> = Struct<[Struct<(Target, ConstPtr<u8>, RawRule, u32)>; N]>;
type Steer<const TESTS: usize, const SETTERS: usize> =
    Kernel<(Gate, DevicePtr<u64>, DevicePtr<u64>, u32, Tests<TESTS>, Setters<SETTERS>)>;
type Number = Struct<(ConstPtr<u8>, u64)>;
type RawDecision = Struct<(Struct<[Number; 3]>, u64, DevicePtr<u8>, u64, u32, u32, u32)>;
type Decide<const TESTS: usize, const SETTERS: usize> = Kernel<(
    Gate,
    DevicePtr<u64>,
    DevicePtr<u64>,
    u32,
    Tests<TESTS>,
    Setters<SETTERS>,
    RawDecision,
)>;

/// The kernels' `Rule`.
type RawRule = u32;
const UNUSED: RawRule = 0;
const NON_ZERO: RawRule = 1;
const EQUAL: RawRule = 2;
const SELECT: RawRule = 3;
const HOLDS: RawRule = 4;
const FAILS: RawRule = 5;

/// An unused setter has none.
struct AnyCondition(Option<Condition>);

impl Arg<Condition> for AnyCondition {
    fn pack(self, packer: &mut Packer<'_>) {
        match &self.0 {
            Some(condition) => Arg::<Condition>::pack(condition, packer),
            None => Arg::<u64>::pack(0u64, packer),
        }
    }
}

/// A flag. That of a monitor is no buffer, since no guard may wait for the launch that reads it.
enum AnyFlag {
    Device(DeviceBuffer<u8>),
    Address(CUdeviceptr),
}

impl Arg<ConstPtr<u8>> for AnyFlag {
    fn pack(self, packer: &mut Packer<'_>) {
        match &self {
            Self::Device(word) => Arg::<ConstPtr<u8>>::pack(word, packer),
            Self::Address(address) => Arg::<u64>::pack(*address, packer),
        }
    }
}

type TestArgs<const N: usize> = [(AnyFlag, u64); N];
type SetterArgs<'a, const N: usize> =
    [((AnyCondition, Gate), Option<&'a DeviceBuffer<u8>>, RawRule, u32); N];

pub(crate) struct HelperKernels {
    set: Kernel<(Gate, Target, ConstPtr<u8>)>,
    one: Steer<1, 1>,
    many: Steer<MAX_TESTS, MAX_SETTERS>,
    decide: Decide<1, 2>,
    all: Decide<MAX_TESTS, MAX_SETTERS>,
}

impl HelperKernels {
    pub(crate) fn load(context: &Context) -> Result<Self> {
        let module = context.builtins().flow(context.handle())?;
        Ok(Self {
            set: Kernel::new(module.function("cuda_graph_set")?)?,
            one: Kernel::new(module.function("cuda_graph_steer_one")?)?,
            many: Kernel::new(module.function("cuda_graph_steer_many")?)?,
            decide: Kernel::new(module.function("cuda_graph_decide")?)?,
            all: Kernel::new(module.function("cuda_graph_steer_all")?)?,
        })
    }
}

/// What one helper works on.
pub(crate) struct Operands<'a> {
    pub(crate) helper: &'a Helper,
    /// Whose placeholders stand for the conditions.
    pub(crate) description: GraphId,
    pub(crate) word: &'a dyn Fn(WordId) -> Result<Decision<Term>>,
    /// In a program that can stop, the word that carries the status to later helpers.
    pub(crate) stop: Option<&'a DeviceBuffer<u64>>,
    /// If it reports.
    pub(crate) status: Option<&'a PinnedBuffer<u64>>,
    pub(crate) monitor: Option<SharedWords>,
}

impl Operands<'_> {
    /// It takes the smallest kernel that can do all that the helper does.
    pub(crate) fn launch(&self, kernels: &HelperKernels) -> Result<Operation> {
        let Helper { tests, setters, may_be_stopped, reports, .. } = self.helper;
        let decision = setters.iter().find_map(|it| it.1.word()).map(self.word).transpose()?;
        let (decision, word) = (decision.as_ref(), decision.as_ref().and_then(Decision::as_word));
        let polls = tests.iter().any(|it| it.0 == Flag::Cancel);
        let (decides, is_plain) =
            (decision.is_some() && word.is_none(), tests.is_empty() && !may_be_stopped && !reports);
        let launch = match (&setters[..], word) {
            _ if polls || decides && (tests.len() > 1 || setters.len() > 2) => {
                self.decide(&kernels.all, decision)?
            }
            _ if decides => self.decide(&kernels.decide, decision)?,
            (&[Setter(index, Rule::NonZero(_) | Rule::Again(_))], Some(word)) if is_plain => {
                let condition = &Condition::placeholder(self.description, index);
                // SAFETY: one thread reads one word, and sets a condition of its graph.
                unsafe {
                    kernels.set.launch(Grid::new(1, 1), (NO_GATE, (condition, NO_GATE), word))
                }
            }
            ([] | [_], _) if tests.len() <= 1 => self.steer(&kernels.one, word)?,
            _ => self.steer(&kernels.many, word)?,
        };
        let mut operation = Operation::from(launch);
        self.monitor.iter().for_each(|it| operation.0.uses.keep(Field::Whole, it.owner()));
        Ok(operation)
    }

    /// Null if the program has no monitor.
    fn monitored(&self, word: usize) -> CUdeviceptr {
        self.monitor.as_ref().map_or(0, |words| words.address(word))
    }

    fn tests<const N: usize>(&self) -> Result<TestArgs<N>> {
        let mut tests = array::from_fn(|_| (AnyFlag::Address(0), 0));
        for (place, &Test(flag, at)) in tests.iter_mut().zip(&self.helper.tests) {
            *place = match flag {
                Flag::Cancel => {
                    (AnyFlag::Address(self.monitored(CANCEL)), Status::Cancelled.encode(at))
                }
                Flag::Of(checkpoint) => {
                    let word = (self.word)(checkpoint.flag)?.as_word().cloned();
                    let word = word.expect("a flag is made of a word");
                    (AnyFlag::Device(word), Status::Yielded(checkpoint.label).encode(at))
                }
            };
        }
        Ok(tests)
    }

    /// Without a `word` they follow the helper's decision.
    fn setters<'a, const N: usize>(&self, word: Option<&'a DeviceBuffer<u8>>) -> SetterArgs<'a, N> {
        array::from_fn(|at| {
            let Some(&Setter(index, rule)) = self.helper.setters.get(at) else {
                return ((AnyCondition(None), NO_GATE), None, UNUSED, 0);
            };
            let (word, rule, operand) = match rule {
                Rule::Always => (None, NON_ZERO, 0),
                // Only an `else` asks that of a decision.
                Rule::Equal(..) if word.is_none() => (None, FAILS, 0),
                _ if word.is_none() => (None, HOLDS, 0),
                Rule::Equal(_, value) => (word, EQUAL, value),
                Rule::Select(_) => (word, SELECT, 0),
                Rule::NonZero(_) | Rule::Again(_) | Rule::Enter(_) => (word, NON_ZERO, 0),
            };
            let condition = AnyCondition(Some(Condition::placeholder(self.description, index)));
            ((condition, NO_GATE), word, rule, operand)
        })
    }

    /// The kernel has room for all of the helper.
    fn steer<const TESTS: usize, const SETTERS: usize>(
        &self,
        kernel: &Steer<TESTS, SETTERS>,
        word: Option<&DeviceBuffer<u8>>,
    ) -> Result<Launch> {
        let may_be_stopped = u32::from(self.helper.may_be_stopped);
        let args =
            (NO_GATE, self.stop, self.status, may_be_stopped, self.tests()?, self.setters(word));
        // SAFETY: one thread touches one element behind each pointer that is not null, and sets
        // conditions of its graph. Only a program that can stop tests, stops or reports, and that
        // has `stop`.
        Ok(unsafe { kernel.launch(Grid::new(1, 1), args) })
    }

    /// As [`steer`](Self::steer), with a kernel that can also compare and count.
    fn decide<const TESTS: usize, const SETTERS: usize>(
        &self,
        kernel: &Decide<TESTS, SETTERS>,
        decision: Option<&Decision<Term>>,
    ) -> Result<Launch> {
        const ZERO: &Term = &Term::Constant(0);
        const NO_CAP: &Term = &Term::Constant(u64::MAX);
        let word = decision.and_then(Decision::as_word);
        let (decision, mut rules) =
            (decision.filter(|_| word.is_none()), self.helper.setters.iter().map(|it| it.1));
        let (outcomes, ends_pass) = match rules.find(|rule| rule.word().is_some()) {
            Some(Rule::Enter(_)) => (Outcomes::ALL, false),
            rule => (
                decision.map_or(Outcomes(0), |it| it.outcomes),
                matches!(rule, Some(Rule::Again(_))),
            ),
        };
        let numbers = decision.map_or([ZERO; 3], |it| {
            [&it.sides[0], &it.sides[1], it.cap.as_ref().unwrap_or(NO_CAP)]
        });
        let capped = decision.and_then(|it| it.cap_label).map_or(Status::Done, Status::Capped);
        let decision = (
            numbers.map(|term| match term {
                Term::Constant(bits) => (None, *bits),
                Term::Device(buffer) => (Some(buffer), 0),
            }),
            capped.encode(TestPoint::Within),
            decision.and_then(|it| it.passes.as_ref()?.buffer()),
            decision.and_then(|it| it.watched_at).map_or(0, |at| self.monitored(at)),
            decision.map_or(0, |it| it.scalar as u32),
            outcomes.0,
            u32::from(ends_pass),
        );
        let may_be_stopped = u32::from(self.helper.may_be_stopped);
        let args = (
            NO_GATE,
            self.stop,
            self.status,
            may_be_stopped,
            self.tests()?,
            self.setters(word),
            decision,
        );
        // SAFETY: as in `steer`. Each number has the size of its type, `launch` keeps the monitor,
        // and a program with a cap that has a label can stop.
        Ok(unsafe { kernel.launch(Grid::new(1, 1), args) })
    }
}

/// Puts a helper behind `gate`, and has it set a gate in the place of each condition for which
/// `as_gate` gives one. The caller gives it the owner of those words.
pub(super) fn give_gates(
    OperationData { action, uses, .. }: &mut OperationData,
    gate: Option<CUdeviceptr>,
    as_gate: impl Fn(ConditionIndex) -> Option<CUdeviceptr>,
) {
    let Action::Kernel(kernel) = action else { return };
    let mut write = |offset: usize, gate: Gate| {
        kernel.args[offset..][..size_of::<Gate>()].copy_from_slice(&gate.to_ne_bytes());
    };
    write(0, gate.unwrap_or(NO_GATE));
    let targets =
        uses.condition_args().filter_map(|(offset, id)| Some((offset, as_gate(id.index)?)));
    for (offset, gate) in Vec::from_iter(targets) {
        write(offset + size_of::<u64>(), gate);
        uses.forget(|field| field == Field::arg(offset));
    }
}
