//! The parameters' values, as the closure of a step sees them.

use std::{any::Any, cell::RefCell, fmt};

use bytemuck::Pod;
use cuda_handles::Result;
use smallvec::SmallVec;

use super::{Bound, Parameter, ParameterIndex, Parameters, ScratchView, Value};
use crate::{
    base::error::invalid, compile::Named, memory::buffer::PinnedBuffer, program::Resource,
};

/// What a closure has asked for.
#[derive(Default)]
pub(crate) struct Requests {
    pub(crate) parameters: SmallVec<[ParameterIndex; 4]>,
    pub(super) named: Named,
    pub(super) skips: bool,
    /// Whether it has been refused a scratch buffer that needs a new place.
    pub(crate) lacks_room: bool,
}

/// The parameters' values, for a closure that describes a step. The step is described again
/// whenever one that it has asked for changes.
pub struct Values<'a> {
    pub(super) parameters: &'a Parameters,
    pub(super) all: &'a [Bound],
    pub(super) scratch: ScratchView<'a>,
    pub(super) is_block: bool,
    /// A parameter that the step is known to use, and that is left out of `requests`.
    pub(crate) known: Option<ParameterIndex>,
    pub(crate) requests: RefCell<Requests>,
}

impl<'a> Values<'a> {
    #[inline]
    pub(crate) fn new(
        parameters: &'a Parameters,
        all: &'a [Bound],
        scratch: ScratchView<'a>,
    ) -> Self {
        Self {
            parameters,
            all,
            scratch,
            is_block: false,
            known: None,
            requests: RefCell::default(),
        }
    }

    /// The value of `parameter`. The step is described again whenever that changes.
    ///
    /// # Errors
    /// [`WrongGraph`](crate::ErrorKind::WrongGraph) if the parameter belongs to another replay.
    #[inline]
    pub fn get<V: Value>(&self, parameter: Parameter<V>) -> Result<&'a V> {
        self.ask(parameter).map(|(_, value)| value)
    }

    /// Makes the step run nothing if `is_skipped`.
    ///
    /// The closure must still describe the work, which can have kernels, copies and fills. The step
    /// keeps its edges and its nodes, in which the library runs an idle thread or moves a few bytes
    /// of its own. So skipping a step, or ceasing to, is a [patch](crate::Applied::Patched). A
    /// launch of no blocks, as with `Grid::new(0, 32)`, runs nothing in the same way.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let sums = DeviceBuffer::from_slice(&context, &[7u32])?;
    /// let mut plan = Replay::builder(&context);
    /// let (is_first, theirs) = (plan.parameter("is_first", 0u8), sums.clone());
    /// let mut replay = plan.program(|p| {
    ///     p.add(move |v| {
    ///         v.skip_if(*v.get(is_first)? == 0);
    ///         Fill::new(&theirs, 0)
    ///     })
    /// })?;
    /// replay.launch(&stream)?;
    /// assert_eq!(sums.to_vec()?, [7]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn skip_if(&self, is_skipped: bool) {
        self.requests.borrow_mut().skips |= is_skipped;
    }

    #[inline]
    pub(super) fn ask<V: Any>(&self, parameter: Parameter<V>) -> Result<(ParameterIndex, &'a V)> {
        let (index, value) = self.parameters.value_in(self.all, parameter)?;
        if self.known != Some(index) {
            self.note(index);
        }
        Ok((index, value))
    }

    #[inline(never)]
    pub(super) fn note(&self, index: ParameterIndex) {
        self.requests.borrow_mut().parameters.push(index);
    }

    /// Of an input or an output, as `kind` says.
    pub(super) fn slot<T: Pod>(
        &self,
        kind: &str,
        parameter: Parameter<PinnedBuffer<T>>,
    ) -> Result<&'a PinnedBuffer<T>> {
        if self.is_block {
            let name = self.parameters.name(self.parameters.index_of(parameter)?);
            let cause = "it moves at each launch, so the block would be recorded again each time; \
                copy it in a step of its own";
            return Err(
                invalid(cause).reporting(format_args!("use {kind} `{name}` in a captured block"))
            );
        }
        let (index, slot) = self.ask(parameter)?;
        let addresses = slot.start()..slot.start() + slot.bytes().len() as u64;
        self.requests.borrow_mut().named.push((Resource::Slot(index.0), addresses));
        Ok(slot)
    }
}

impl fmt::Debug for Values<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Values({} parameters)", self.all.len())
    }
}
