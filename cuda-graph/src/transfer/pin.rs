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

/// The places that a [`PinScope`] can pin: [`Host`] and [`HostMut`].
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

/// Runs `work` with a scope that [pins](PinScope::pin) borrowed slices and arrays where they lie. Copies between
/// their views and the device then return at once if they are given a stream, downloads too. `docs/pinning.md` has more.
///
/// However `work` ends, this waits for those copies, and then unpins the memory. The driver does that only
/// when all running work has ended, and holds up other threads' launches meanwhile. So put a loop in a scope, and not a
/// scope in a loop.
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
/// # Errors
/// That of `work`, which is of kind [`Other`](ErrorKind::Other) unless it is this library's. Else a device fault, or
/// a failure of a host callback before a download that no wait has reported yet. A thread that is capturing or must not
/// wait is refused before `work` runs.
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
    /// Pins a borrowed slice, array, `Vec` or view of one, from its lowest element to its highest, and gives a view
    /// with the same layout. It stays borrowed until the scope ends. Meanwhile the host reaches it through the view's
    /// [guards](View::read), and it can be written if it was borrowed mutably.
    ///
    /// # Errors
    /// If some of that range is pinned already, or the system does not pin its kind of memory, or it is `bool`s that
    /// are borrowed mutably.
    pub fn pin<V>(
        &'scope self,
        elements: V,
    ) -> Result<View<V::Element, <V::Place as Pinnable>::Pinned<'scope>>>
    where
        V: IntoView<Place: Pinnable + 'scope>,
    {
        // SAFETY: the place says so.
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
