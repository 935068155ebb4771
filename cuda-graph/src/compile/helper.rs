//! The launches of the helper kernels in `kernels/flow.cu`.
#![allow(unsafe_code)]

use std::array;

use cuda_handles::{Result, sys::CUdeviceptr};

use crate::{
    base::{
        grid::Grid,
        id::{ConditionIndex, GraphId},
    },
    device::context::Context,
    memory::buffer::{DeviceBuffer, PinnedBuffer},
    op::{
        Action, Arg, Condition, ConstPtr, DevicePtr, Field, Kernel, Launch, OperationData, Packer,
        Struct,
    },
    program::{Helper, MAX_SETTERS, MAX_TESTS, Rule, Setter, Status, WordId},
};

/// The address of a gate, which is null until [`give_gates`] has one. That relies on where it stands: first among a
/// kernel's parameters, and right behind each condition.
type Gate = u64;
const NO_GATE: Gate = 0;

type Target = Struct<(Condition, Gate)>;
type Tests<const N: usize> = Struct<[Struct<(ConstPtr<u8>, u64)>; N]>;
type Setters<const N: usize> = Struct<[Struct<(Target, ConstPtr<u8>, RawRule, u32)>; N]>;
type Steer<const TESTS: usize, const SETTERS: usize> =
    Kernel<(Gate, DevicePtr<u64>, DevicePtr<u64>, u32, Tests<TESTS>, Setters<SETTERS>)>;

/// The kernels' `Rule`.
type RawRule = u32;
const UNUSED: RawRule = 0;
const NON_ZERO: RawRule = 1;
const EQUAL: RawRule = 2;
const SELECT: RawRule = 3;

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

pub(crate) struct HelperKernels {
    set: Kernel<(Gate, Target, ConstPtr<u8>)>,
    one: Steer<1, 1>,
    many: Steer<MAX_TESTS, MAX_SETTERS>,
}

impl HelperKernels {
    pub(crate) fn load(context: &Context) -> Result<Self> {
        let module = context.builtins().flow(context.handle())?;
        Ok(Self {
            set: Kernel::new(module.function("cuda_graph_set")?)?,
            one: Kernel::new(module.function("cuda_graph_steer_one")?)?,
            many: Kernel::new(module.function("cuda_graph_steer_many")?)?,
        })
    }
}

/// What one helper works on.
pub(crate) struct Operands<'a> {
    /// Whose placeholders stand for the conditions.
    pub(crate) description: GraphId,
    /// Gives four aligned bytes.
    pub(crate) word: &'a dyn Fn(WordId) -> Result<DeviceBuffer<u8>>,
    /// In a program with checkpoints, the word that carries a yield to later helpers.
    pub(crate) stop: Option<&'a DeviceBuffer<u64>>,
    /// If it reports.
    pub(crate) status: Option<&'a PinnedBuffer<u64>>,
}

impl Operands<'_> {
    pub(crate) fn launch(&self, kernels: &HelperKernels, helper: &Helper) -> Result<Launch> {
        let is_plain = helper.tests.is_empty() && !helper.may_be_stopped && !helper.reports;
        match helper.setters[..] {
            [Setter(index, Rule::NonZero(word))] if is_plain => {
                let condition = &Condition::placeholder(self.description, index);
                let args = (NO_GATE, (condition, NO_GATE), &(self.word)(word)?);
                // SAFETY: one thread reads one word, and sets a condition of its graph.
                Ok(unsafe { kernels.set.launch(Grid::new(1, 1), args) })
            }
            [] | [_] if helper.tests.len() <= 1 => self.steer(&kernels.one, helper),
            _ => self.steer(&kernels.many, helper),
        }
    }

    /// The kernel has room for all of `helper`.
    fn steer<const TESTS: usize, const SETTERS: usize>(
        &self,
        kernel: &Steer<TESTS, SETTERS>,
        helper: &Helper,
    ) -> Result<Launch> {
        let mut tests: [_; TESTS] = array::from_fn(|_| (None, 0));
        for (place, test) in tests.iter_mut().zip(&helper.tests) {
            *place = (Some((self.word)(test.flag)?), Status::Yielded(test.label).encode());
        }
        let mut setters: [_; SETTERS] = array::from_fn(|_| (None, None, UNUSED, 0));
        for (place, &Setter(index, rule)) in setters.iter_mut().zip(&helper.setters) {
            let (word, rule, operand) = match rule {
                Rule::Always => (None, NON_ZERO, 0),
                Rule::NonZero(word) => (Some(word), NON_ZERO, 0),
                Rule::Equal(word, value) => (Some(word), EQUAL, value),
                Rule::Select(word) => (Some(word), SELECT, 0),
            };
            let word = word.map(self.word).transpose()?;
            *place = (Some(Condition::placeholder(self.description, index)), word, rule, operand);
        }
        let args = (
            NO_GATE,
            self.stop,
            self.status,
            u32::from(helper.may_be_stopped),
            tests.each_ref().map(|(flag, status)| (flag.as_ref(), *status)),
            setters.each_ref().map(|(condition, word, rule, operand)| {
                ((AnyCondition(condition.clone()), NO_GATE), word.as_ref(), *rule, *operand)
            }),
        );
        // SAFETY: one thread touches one element behind each pointer that is not null, and sets
        // conditions of its graph. Only a program with checkpoints tests, stops or reports, and that has
        // `stop`.
        Ok(unsafe { kernel.launch(Grid::new(1, 1), args) })
    }
}

/// Puts a helper behind `gate`, and has it set a gate in the place of each condition for which `as_gate` gives one. The
/// caller gives it the owner of those words.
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
