//! The only references into pinned memory.
#![allow(unsafe_code)]

use std::{
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut, Range},
    ptr::NonNull,
};

use bytemuck::Pod;

use super::PinnedMemory;
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        poll::poll_until,
        this_thread,
    },
    bytes::{
        footprint::Footprint,
        span::{AccessMode, Demand, Span},
    },
    effects::{
        access::{Access, Patience},
        failure::Failure,
    },
    stream::HostAccess,
};

fn blame(error: Error, mode: AccessMode) -> Error {
    let verb = if mode == AccessMode::Read { "read" } else { "write" };
    error.reporting(format_args!("{verb} pinned memory"))
}

fn ended_early() -> Error {
    Error::new(ErrorKind::Driver, "the driver's wait ended before the work did")
}

/// Some bytes of pinned memory that the host may use through their address. It excludes other work
/// and guards as a guard of its mode does.
#[doc(hidden)]
#[derive(Debug)]
pub struct Reservation(Access);

impl Drop for Reservation {
    fn drop(&mut self) {
        if !this_thread::is_forked() {
            self.0.unguard();
        }
    }
}

/// A range that the ledger has granted.
struct Granted<'a, T> {
    elements: NonNull<[T]>,
    _reservation: Reservation,
    memory: PhantomData<(&'a PinnedMemory, *mut T)>,
}

// SAFETY: this stands for a `&[T]` or a `&mut [T]`, and any thread may end the grant.
unsafe impl<T: Send + Sync> Send for Granted<'_, T> {}
// SAFETY: a shared guard gives only `&[T]`.
unsafe impl<T: Sync> Sync for Granted<'_, T> {}

/// Shared access to pinned memory. While it exists, work that writes those bytes is refused.
pub struct ReadGuard<'a, T>(Granted<'a, T>);

/// Exclusive access to pinned memory. While it exists, work that uses those bytes is refused.
pub struct WriteGuard<'a, T>(Granted<'a, T>);

/// Each method takes a range of bytes and shows it as elements of `T`.
///
/// A guard waits for queued work, never for another guard: one that conflicts is an error of kind
/// [`ErrorKind::Guarded`]. It counts as held from when it starts to wait. If a host callback failed
/// that was to write these bytes, or came before work that did, and no wait has reported that, the
/// guard does.
///
/// Once the [address](Self::address) has been given out, a guard first waits for all work that may
/// have been given it, as a [read of device memory](crate::DeviceMemory::copy_to) does. That gives
/// [`ErrorKind::Capturing`] while a blocking stream is being captured.
impl PinnedMemory {
    /// Waits for the queued work that writes these bytes.
    pub fn read<T: Pod>(&self, bytes: Range<usize>) -> Result<ReadGuard<'_, T>> {
        self.wait_for_grant(bytes, AccessMode::Read).map(ReadGuard)
    }

    /// Waits for the queued work that reads or writes these bytes.
    pub fn write<T: Pod>(&self, bytes: Range<usize>) -> Result<WriteGuard<'_, T>> {
        self.wait_for_grant(bytes, AccessMode::Write).map(WriteGuard)
    }

    /// As [`read`](Self::read), but gives `None` where that would wait.
    pub fn try_read<T: Pod>(&self, bytes: Range<usize>) -> Result<Option<ReadGuard<'_, T>>> {
        Ok(self.grant(bytes, AccessMode::Read, Patience::Poll)?.map(ReadGuard))
    }

    /// As [`write`](Self::write), but gives `None` where that would wait.
    pub fn try_write<T: Pod>(&self, bytes: Range<usize>) -> Result<Option<WriteGuard<'_, T>>> {
        Ok(self.grant(bytes, AccessMode::Write, Patience::Poll)?.map(WriteGuard))
    }

    /// As [`read`](Self::read) or [`write`](Self::write), for bytes with gaps, to which no
    /// reference can point. The reservation does not keep the memory alive.
    #[doc(hidden)]
    pub fn reserve(&self, bytes: Footprint, mode: AccessMode) -> Result<Reservation> {
        self.try_to_reserve(bytes, mode, Patience::Wait)?.ok_or_else(ended_early)
    }

    /// As [`reserve`](Self::reserve), but gives `None` where that would wait.
    #[doc(hidden)]
    pub fn try_reserve(&self, bytes: Footprint, mode: AccessMode) -> Result<Option<Reservation>> {
        self.try_to_reserve(bytes, mode, Patience::Poll)
    }

    fn try_to_reserve(
        &self,
        bytes: Footprint,
        mode: AccessMode,
        patience: Patience,
    ) -> Result<Option<Reservation>> {
        (self.strided_access(bytes, mode).and_then(|access| self.admit(access, patience)))
            .map_err(|error| blame(error, mode))
    }

    /// Whether no queued work uses the memory. It leaves callbacks' failures to others.
    #[doc(hidden)]
    pub fn is_unused(&self) -> Result<bool> {
        self.reach_uses(Patience::Poll)
    }

    /// Waits for that. It sleeps between questions if it `sleeps`, and otherwise
    /// waits in the driver, which spins and ends some 50 µs sooner.
    #[doc(hidden)]
    pub fn await_unused(&self, sleeps: bool) -> Result<()> {
        if !sleeps {
            return self.reach_uses(Patience::Wait).map(drop);
        }
        let outcome = || Some(self.is_unused()).filter(|unused| !matches!(unused, Ok(false)));
        poll_until(None, outcome).unwrap_or_else(|| Err(ended_early())).map(drop)
    }

    fn reach_uses(&self, patience: Patience) -> Result<bool> {
        (self.access(0..self.len(), AccessMode::Write).and_then(|all| self.exclude(all, patience)))
            .map(|reservation| reservation.is_some())
            .map_err(|error| blame(error, AccessMode::Write))
    }

    fn admit(&self, access: Access, patience: Patience) -> Result<Option<Reservation>> {
        let Some(reservation) = self.exclude(access, patience)? else { return Ok(None) };
        self.report_failures(reservation.0.span()).map(|()| Some(reservation))
    }

    /// Those of host callbacks that came before a write to these bytes.
    pub(super) fn report_failures(&self, bytes: Range<usize>) -> Result<()> {
        let (streams, is_lent) = (self.context().streams(), self.is_lent());
        if streams.failures.are_possible() {
            let read = Span::new(self.start() + bytes.start as u64, bytes.len(), AccessMode::Read);
            Failure::report(streams.failures_before(&Demand::new(&[read], is_lent))?.into_iter())?;
        }
        Ok(())
    }

    fn exclude(&self, access: Access, patience: Patience) -> Result<Option<Reservation>> {
        this_thread::may_call_driver()?;
        patience.expect_allowed(this_thread::expect_not_capturing)?;
        if self.is_lent() && !HostAccess::reach_undeclared(self.context(), patience)? {
            return Ok(None);
        }
        if !access.guard(patience)? {
            return Ok(None);
        }
        let reservation = Reservation(access);
        // After a fault the ledger forgets work that never finished.
        self.context().health().map(|()| Some(reservation))
    }

    fn wait_for_grant<T>(&self, bytes: Range<usize>, mode: AccessMode) -> Result<Granted<'_, T>> {
        self.grant(bytes, mode, Patience::Wait)?.ok_or_else(ended_early)
    }

    fn grant<T>(
        &self,
        bytes: Range<usize>,
        mode: AccessMode,
        patience: Patience,
    ) -> Result<Option<Granted<'_, T>>> {
        let grant = || {
            let access = self.access(bytes.clone(), mode)?;
            let (elements, memory) = (self.elements(bytes)?, PhantomData);
            let reservation = self.admit(access, patience)?;
            Ok(reservation.map(|_reservation| Granted { elements, _reservation, memory }))
        };
        grant().map_err(|error| blame(error, mode))
    }

    /// `bytes` is in bounds.
    fn elements<T>(&self, bytes: Range<usize>) -> Result<NonNull<[T]>> {
        let first = NonNull::new(self.as_ptr().wrapping_add(bytes.start).cast::<T>());
        match (first, bytes.len().checked_rem(size_of::<T>())) {
            (Some(first), Some(0)) if first.is_aligned() => {
                Ok(NonNull::slice_from_raw_parts(first, bytes.len() / size_of::<T>()))
            }
            _ => {
                let name = std::any::type_name::<T>();
                let cause = format!("bytes {bytes:?} are not whole, aligned elements of `{name}`");
                Err(Error::new(ErrorKind::InvalidArgument, cause))
            }
        }
    }
}

impl<T> Granted<'_, T> {
    fn as_slice(&self) -> &[T] {
        // SAFETY: the elements are in bounds, aligned and initialized, and any bytes are a valid
        // `Pod`. The borrow keeps them alive, and the ledger keeps other writers away.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_slice()
    }
}

impl<T> Deref for WriteGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_slice()
    }
}

impl<T> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `as_slice`, and the ledger keeps readers away from a write guard too.
        unsafe { self.0.elements.as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for ReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for WriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
