//! Pins borrowed memory for a scope.
//!
//! Its views are those of pinned memory like any other, so they take the same routes and have the same guards. Their
//! place is no [`Memory`](crate::Memory), which keeps them out of graphs, and has the scope's lifetime.
#![allow(unsafe_code)]

use std::{fmt, marker::PhantomData, mem, ptr, sync::Mutex};

use cuda_handles::{AccessMode, CallbackResult, Error, ErrorKind, HostAccess, Result, ScopedPin};

use crate::{
    base::{error::invalid, sync::lock},
    device::context::Context,
    memory::{
        buffer::Storage,
        view::{
            End, Host, HostMut, IntoView, Mapped, Pinned, PinnedMut, PinnedPlace, Place, Store,
            View,
        },
    },
};

/// The places that a [`PinScope`] can pin: [`Host`] and [`HostMut`]. It is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not borrowed host memory, so no scope can pin it"
)]
pub trait Pinnable: Place {
    /// Where the memory is while it is pinned: [`Pinned`] or [`PinnedMut`].
    type Pinned<'scope>: PinnedPlace;

    #[doc(hidden)]
    const MODE: AccessMode;
}

impl Pinnable for Host<'_> {
    type Pinned<'scope> = Pinned<'scope>;
    const MODE: AccessMode = AccessMode::Read;
}

impl Pinnable for HostMut<'_> {
    type Pinned<'scope> = PinnedMut<'scope>;
    const MODE: AccessMode = AccessMode::Write;
}

/// Pins memory that lives for `'env`, until the end of its [`pin_scope`]. Threads can share it.
pub struct PinScope<'scope, 'env: 'scope> {
    context: Context,
    pins: Mutex<Vec<ScopedPin>>,
    /// Neither can shrink, or what is borrowed for less than the whole scope could be pinned.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// Runs `work` with a scope that [pins](PinScope::pin) borrowed slices and arrays where they lie.
///
/// The device can copy only pinned memory by itself. Ordinary memory goes through the
/// [staging ring](super#the-staging-ring), which takes the host's threads, and a download to it makes
/// the caller wait. So pin memory that is copied many times, or while the host has other work to do.
/// Copies between a scope's views and the device return at once if they are given a stream.
///
/// ```
/// # use cuda_graph::{*, transfer::*};
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let (input, mut output) = ([1u8, 2, 3], [0f32; 3]);
/// let on_device = DeviceBuffer::<f32>::zeroed(&context, 3)?;
/// pin_scope(&context, |scope| {
///     copy(convert(scope.pin(&input)?), &on_device, Some(&stream))?;
///     copy(&on_device, scope.pin(&mut output)?, Some(&stream))?;
///     Ok(())
/// })?;
/// assert_eq!(output, [1.0, 2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// What a scope pins stays borrowed until the scope ends, and the scope cannot end before the copies
/// that use it do. That holds on whichever stream and thread they were queued, and whether `work`
/// returns, fails or panics. So the device never uses memory that the program has got back.
///
/// # Put a loop in a scope, and not a scope in a loop
///
/// The end of a scope unpins the memory. The driver does that only when all the device's running
/// work has ended, and holds up other threads' launches meanwhile. Beside a kernel that runs until
/// the host stops it, use a [`PinnedBuffer`](crate::PinnedBuffer), whose drop never waits.
///
/// # Limits
///
/// A view cannot leave its scope, so it cannot be given to a kernel or be an operand of a
/// [`Transfer`](crate::Transfer), and a copy of it on a capturing stream is refused. Those take a
/// `PinnedBuffer`. [`Transfer::snapshot`](crate::Transfer::snapshot) does take such a view, since it
/// keeps a copy of the elements.
///
/// # Errors
///
/// - A thread that is capturing or must not wait is refused before `work` runs.
/// - An error of `work` is passed on. It is of kind [`Other`](ErrorKind::Other) unless it is this
///   library's.
/// - Otherwise the end of the scope reports a device fault, or a failure of a host callback that came
///   before a download and that no wait has reported yet.
pub fn pin_scope<'env, R>(
    context: &Context,
    work: impl for<'scope> FnOnce(&'scope PinScope<'scope, 'env>) -> CallbackResult<R>,
) -> Result<R> {
    HostAccess::expect_allowed().map_err(|error| error.reporting("pin memory for a scope"))?;
    let scope =
        PinScope { context: context.clone(), pins: Mutex::default(), lifetimes: PhantomData };
    let end = || ScopedPin::end(mem::take(&mut lock(&scope.pins)));
    // Unlike `defer_on_unwind`, this takes no notice of whether the thread was unwinding already.
    scopeguard::defer!(drop(end()));
    let outcome = work(&scope);
    let ended = end();
    let value = outcome.map_err(|error| Error::from_closure(ErrorKind::Other, error))?;
    ended.map(|()| value).map_err(|error| error.reporting("end a scope of pinned memory"))
}

impl<'scope> PinScope<'scope, '_> {
    /// Pins a borrowed slice, array, `Vec` or view of one, and gives a view with the same layout. With
    /// the feature `ndarray`, it takes that crate's arrays and views too.
    ///
    /// The memory stays borrowed until the scope ends. Meanwhile the host reaches it through the view's
    /// guards, [`read`](View::read) and [`write`](View::write). Copies and guards can write it only if
    /// it was borrowed mutably, which the compiler checks.
    ///
    /// [Each byte can be pinned only once](crate::PinnedBuffer#each-byte-is-pinned-once), and a strided
    /// view is pinned from its lowest element to its highest, gaps included. So pin a whole matrix and
    /// then split the view, and let threads share the views of one scope.
    ///
    /// # Errors
    /// - Some of that range is pinned already, in this scope or in any other way.
    /// - The system does not pin its kind of memory.
    /// - It is `bool`s that are borrowed mutably, to which the device could write other bytes than 0
    ///   and 1.
    pub fn pin<V>(
        &'scope self,
        elements: V,
    ) -> Result<View<V::Element, <V::Place as Pinnable>::Pinned<'scope>>>
    where
        V: IntoView<Place: Pinnable + 'scope>,
    {
        // SAFETY: a `Pinnable` place is host memory that is borrowed in its `MODE`, and the bound makes
        // that borrow outlive `'scope`. No other crate can implement the trait.
        let pin = |view: View<_, _>| unsafe { self.pin_end(view.end, V::Place::MODE) };
        (elements.into_view().and_then(pin).map(View::of))
            .map_err(|error| error.reporting("pin a view"))
    }

    /// # Safety
    /// The elements are host memory that is borrowed in this mode for `'scope`.
    unsafe fn pin_end(&self, mut end: End, mode: AccessMode) -> Result<End> {
        if mode == AccessMode::Write && matches!(end.store, Store::Host { is_bool: true, .. }) {
            let cause = "the device could write other bytes than 0 and 1 to its `bool`s";
            return Err(invalid(cause).advising("pin `u8`s, or copy to it without pinning it"));
        }
        let span = end.addresses()?.span();
        let start = ptr::with_exposed_provenance_mut(span.start);
        // SAFETY: `pin_scope` ends the pin within `'scope`, on a thread that it has checked. The view reaches
        // only the borrowed elements, lends no address, and ends with the scope, as its guards do.
        let pin = unsafe { ScopedPin::new(self.context.handle(), start, span.len(), mode) }?;
        let mapped = Mapped { memory: pin.memory().to_any(), context: self.context.clone() };
        lock(&self.pins).push(pin);
        end.layout.offset = end.store.base() as usize + end.layout.offset - span.start;
        Ok(End { store: Store::Mapped(mapped), ..end })
    }
}

impl fmt::Debug for PinScope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinScope({} ranges)", lock(&self.pins).len())
    }
}
