//! The host's way to a pinned view, whose gaps others may be using.

use std::marker::PhantomData;

use cuda_handles::{AccessMode, Reservation, Result};

use super::{End, Host, HostMut, PinnedPlace, View, Writable};
use crate::base::error::invalid;

/// Shared access to a pinned view. While it exists, work that writes those elements is refused.
#[derive(Debug)]
pub struct ViewGuard<'a, T> {
    end: &'a End,
    element: PhantomData<fn() -> T>,
    _reservation: Reservation,
}

/// Exclusive access to a pinned view. While it exists, work that uses those elements is refused.
#[derive(Debug)]
pub struct ViewGuardMut<'a, T>(ViewGuard<'a, T>);

/// As a [`PinnedBuffer`](crate::PinnedBuffer)'s guards, these wait only for the work that uses the
/// view's own elements. So one block of columns can be filled while its neighbour is in flight.
impl<T, P: PinnedPlace> View<T, P> {
    /// Waits for the queued work that writes these elements.
    pub fn read(&self) -> Result<ViewGuard<'_, T>> {
        self.guard(AccessMode::Read, true)?.ok_or_else(|| invalid("the view is not pinned"))
    }

    /// Waits for the queued work that reads or writes these elements.
    pub fn write(&self) -> Result<ViewGuardMut<'_, T>>
    where
        P: Writable,
    {
        let guard = self.guard(AccessMode::Write, true)?;
        guard.map(ViewGuardMut).ok_or_else(|| invalid("the view is not pinned"))
    }

    /// As [`read`](Self::read), but gives `None` where that would wait.
    pub fn try_read(&self) -> Result<Option<ViewGuard<'_, T>>> {
        self.guard(AccessMode::Read, false)
    }

    /// As [`write`](Self::write), but gives `None` where that would wait.
    pub fn try_write(&self) -> Result<Option<ViewGuardMut<'_, T>>>
    where
        P: Writable,
    {
        Ok(self.guard(AccessMode::Write, false)?.map(ViewGuardMut))
    }

    fn guard(&self, mode: AccessMode, waits: bool) -> Result<Option<ViewGuard<'_, T>>> {
        let End { store, layout, .. } = &self.end;
        if mode == AccessMode::Write {
            layout.expect_distinct().map_err(|error| error.reporting("write pinned memory"))?;
        }
        let reservation = match store.pinned() {
            Some(memory) if !waits => memory.try_reserve(layout.footprint()?, mode)?,
            _ => self.end.reserve(mode)?,
        };
        Ok(reservation.map(|_reservation| ViewGuard {
            end: &self.end,
            element: PhantomData,
            _reservation,
        }))
    }
}

impl<T> ViewGuard<'_, T> {
    fn end(&self) -> End {
        End { store: self.end.store.as_host(), ..self.end.clone() }
    }

    /// The elements, as host memory: to copy, or to take as [slices](View::into_slice) or, with the
    /// `ndarray` feature, with `into_array`.
    pub fn view(&self) -> View<T, Host<'_>> {
        View::of(self.end())
    }
}

impl<T> ViewGuardMut<'_, T> {
    /// The elements, as host memory: to copy to or from, or to take as [slices](View::into_slice) or, with the
    /// `ndarray` feature, with `into_array`.
    pub fn view(&mut self) -> View<T, HostMut<'_>> {
        View::of(self.0.end())
    }
}
