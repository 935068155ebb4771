//! The program's closure with its state, and eager runs of it that can be undone.

use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Error, Result, Tensor, bail};

use crate::{
    journal::{self, Mode},
    kv_cache::Advance,
    tensors::{self, Tensors, duplicate, overwrite},
};

type Closure<I, O> = Box<dyn Fn(&I) -> Result<O> + Send>;

/// Nothing behind this crate's locks is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Step<I, O> {
    pub device: Device,
    pub state: Vec<Tensor>,
    /// Or why it cannot be replayed.
    closure: Mutex<Result<Closure<I, O>>>,
}

impl<I: Tensors, O: Tensors> Step<I, O> {
    pub fn new(device: Device, state: Vec<Tensor>, closure: Closure<I, O>) -> Result<Self> {
        tensors::expect_on(&device, "state tensor", &state)?;
        if let Some(index) = state.iter().position(|tensor| !tensor.is_contiguous()) {
            bail!(
                "state tensor {index} of the step is not contiguous, so it cannot be restored; \
                 declare the tensor that it is a view of"
            );
        }
        Ok(Self { device, state, closure: Mutex::new(Ok(closure)) })
    }

    /// Runs the closure. Returns what it did to caches, even if it then failed.
    pub fn call(&self, mode: Mode, input: &I) -> (Result<O>, Vec<Advance>) {
        let (output, journal) = journal::keep(mode, || match &*lock(&self.closure) {
            Ok(closure) => closure(input),
            Err(refusal) => Err(Error::msg(refusal)),
        });
        let output = output.and_then(|output| {
            tensors::expect_on(&self.device, "output", &output)?;
            if !journal.advances.iter().all(|advance| advance.is_on(&self.device)) {
                bail!("the step advances a KvCache of another device; make it on {:?}", self.device);
            }
            if journal.has_read_length {
                bail!(
                    "the step asks a KvCache for its length, a position that would be baked into the graph; \
                     use the `Positions` that `advance` gives, which are on the device"
                );
            }
            Ok(output)
        });
        (output, journal.advances)
    }

    /// As in a replay, the closure works on a copy of `input`, and the caller gets a copy of its
    /// output.
    pub fn run_eagerly(&self, input: &I, undo: &mut Undo<'_>) -> Result<O> {
        let (output, advances) = self.call(Mode::Eager, &input.map_tensors(duplicate)?);
        undo.advances.extend(advances);
        output?.map_tensors(duplicate)
    }

    /// Puts the state back if `work` fails.
    pub fn attempt<T>(&self, work: impl FnOnce(&mut Undo<'_>) -> Result<T>) -> Result<T> {
        let saved = self.state.iter().map(duplicate).collect::<Result<_>>()?;
        let mut undo = Undo { state: &self.state, saved, advances: Vec::new() };
        work(&mut undo).map_err(|error| match undo.rewind() {
            Ok(()) => error,
            Err(also) => error.context(format!("the step's state could not be restored: {also}")),
        })
    }

    /// Drops the closure, and has every later call fail with the returned error.
    ///
    /// A step that has once differed from its replay could pass the next checks by chance. And one
    /// that has failed in a capture may hold tensors that never got their memory.
    #[cfg(any(feature = "cuda", test))]
    pub fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        let message = format!("cannot replay the step: {cause}");
        *lock(&self.closure) = Err(Error::Msg(message.clone()));
        Error::msg(message)
    }

    #[cfg(feature = "cuda")]
    pub fn is_refused(&self) -> bool {
        lock(&self.closure).is_err()
    }
}

/// The way back to the state before a call.
pub(crate) struct Undo<'a> {
    state: &'a [Tensor],
    saved: Vec<Tensor>,
    /// Those since the last rewind.
    pub advances: Vec<Advance>,
}

impl Undo<'_> {
    pub fn rewind(&mut self) -> Result<()> {
        self.advances.drain(..).try_for_each(|advance| advance.undo())?;
        self.state.iter().zip(&self.saved).try_for_each(|(state, saved)| overwrite(state, saved))
    }
}
