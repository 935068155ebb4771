//! Host callbacks.

use std::{fmt, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{Access, AccessMode, Callback, CallbackResult, CallbackScope, Result};

use super::{
    action::Action,
    data::OperationData,
    operation::{Operation, operation_type},
    uses::Field,
};
use crate::memory::buffer::{PinnedBuffer, check_lengths};

type Closure = Arc<dyn Fn(&HostScope<'_>) -> CallbackResult + Send + Sync>;

/// A closure that runs on one of the driver's threads, in order with the work around it.
///
/// It must not call CUDA, or wait for anything that does. Calls into this library give
/// [`WrongThread`](crate::ErrorKind::WrongThread) there, and dropping is fine.
///
/// If it panics or returns an error, the work behind it still runs. The first wait that covers that
/// run gives [`CallbackFailed`](crate::ErrorKind::CallbackFailed): the stream's
/// [`synchronize`](crate::Stream::synchronize), a [`Completion`](crate::Completion) of the stream,
/// an event behind it, or a read of memory that the closure or the work behind it has written.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let counter = PinnedBuffer::<u32>::zeroed(&context, 1)?;
/// let theirs = counter.clone();
/// let count = HostCall::new(move |host| {
///     let mut value = [0];
///     host.read(&theirs, &mut value)?;
///     Ok(host.write(&theirs, &[value[0] + 1])?)
/// });
/// stream.submit(count.writes(&counter))?;
/// assert_eq!(*counter.read()?, [1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use = "an operation does nothing until it is submitted or put in a graph"]
pub struct HostCall {
    /// Its first owner is that of its callback.
    operation: Operation,
    closure: Closure,
}
operation_type!(HostCall);

fn bind(closure: &Closure, declared: Vec<Access>) -> Callback {
    let closure = closure.clone();
    Callback::new(declared, move |scope| closure(&HostScope(scope)))
}

impl HostCall {
    /// The closure runs each time the operation does, possibly on several threads at once.
    pub fn new(closure: impl Fn(&HostScope<'_>) -> CallbackResult + Send + Sync + 'static) -> Self {
        let closure: Closure = Arc::new(closure);
        Self { operation: Operation::of_callback(bind(&closure, Vec::new())), closure }
    }

    /// Lets the closure [read](HostScope::read) `buffer`, or slices of it.
    pub fn reads<T: Pod>(self, buffer: &PinnedBuffer<T>) -> Self {
        self.declare(buffer, AccessMode::Read)
    }

    /// Lets the closure read and [write](HostScope::write) `buffer`, or slices of it.
    pub fn writes<T: Pod>(self, buffer: &PinnedBuffer<T>) -> Self {
        self.declare(buffer, AccessMode::Write)
    }

    fn declare<T: Pod>(mut self, buffer: &PinnedBuffer<T>, mode: AccessMode) -> Self {
        let OperationData { action, uses, .. } = &mut *self.operation.0;
        uses.buffer(Field::Whole, buffer, mode);
        // Clones of this value keep the callback that they have, with what it declared.
        let callback = bind(&self.closure, uses.accesses());
        (uses.holds[0].owner, *action) = (callback.owner(), Action::Host(callback));
        self
    }
}

impl fmt::Debug for HostCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostCall").field(&self.operation).finish()
    }
}

/// A running [`HostCall`]'s way to the pinned buffers that it declared.
///
/// It copies and gives no references, since work on another stream may be using the same bytes.
#[derive(Debug)]
pub struct HostScope<'a>(&'a CallbackScope);

impl HostScope<'_> {
    /// Copies `buffer` into `out`, which must be as long.
    pub fn read<T: Pod>(&self, buffer: &PinnedBuffer<T>, out: &mut [T]) -> Result<()> {
        check_lengths(buffer.len(), out.len())?;
        self.0.read(buffer.memory(), buffer.bytes().start, bytemuck::cast_slice_mut(out))
    }

    /// Copies `elements` into `buffer`, which must be as long.
    pub fn write<T: Pod>(&self, buffer: &PinnedBuffer<T>, elements: &[T]) -> Result<()> {
        check_lengths(elements.len(), buffer.len())?;
        self.0.write(buffer.memory(), buffer.bytes().start, bytemuck::cast_slice(elements))
    }
}
