//! A warp's loads, stores and atomics, each checked against exact bounds.

use std::{
    ops::Range,
    ptr,
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::*},
};

use cuda_sys::CUresult;

use super::{
    fault::{Fault, Faults},
    warp::{Scope, Warp},
};
use crate::{memory::Miss, ptx::code::*, races::Mode};

/// Where each lane's bytes are on the host.
type Places = [*mut u8; WARP];

/// Evaluates `$body` with `$atomic` as the atomic integer of so many bytes. Other streams' threads and the host may
/// use global memory meanwhile.
macro_rules! with_atomic {
    ($bytes:expr, $atomic:ident => $body:expr) => {
        with_atomic!($bytes, $atomic, $body, 1 AtomicU8, 2 AtomicU16, 4 AtomicU32, _ AtomicU64)
    };
    ($bytes:expr, $atomic:ident, $body:expr, $($size:tt $type:ident),+) => {
        match $bytes {
            $(#[allow(clippy::useless_conversion)] $size => {
                type $atomic = $type;
                $body
            })+
        }
    };
}

/// What makes addresses like this one generic: the bits to add, and those to keep.
fn window(space: Space, address: u64) -> (u64, u64) {
    match space {
        Space::Generic | Space::Global => (0, u64::MAX),
        Space::Param if window_of(address) == ARGUMENTS => (0, u64::MAX),
        Space::Shared => (SHARED, u32::MAX.into()),
        Space::Local | Space::Param => (LOCAL, u32::MAX.into()),
    }
}

/// One lane's access, at a generic address.
#[derive(Clone, Copy)]
struct Attempt {
    lane: usize,
    address: u64,
    len: u64,
    mode: Mode,
}

impl Attempt {
    fn describe(self) -> String {
        let (space, address) = match window_of(self.address) {
            SHARED => ("shared address ", self.address - SHARED),
            LOCAL => ("local address ", self.address - LOCAL),
            ARGUMENTS => ("parameter address ", self.address - ARGUMENTS),
            _ => ("", self.address),
        };
        format!("it {} {} bytes at {space}{address:#x}", self.mode.verb(), self.len)
    }
}

impl Warp {
    /// `nearest` is what the access has missed, with its addresses.
    fn out_of_bounds(&self, attempt: Attempt, nearest: Option<(&str, Range<u64>)>) -> Box<Fault> {
        let place =
            nearest.map_or("in no buffer or variable".into(), |(what, Range { start, end })| {
                let offset = attempt.address.wrapping_sub(start).cast_signed();
                format!("at offset {offset} of {what} of {} bytes", end - start)
            });
        let what = format!("goes out of bounds: {}, {place}", attempt.describe());
        self.fault(attempt.lane, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what)
    }

    /// The generic addresses of the segment that has all of an access, and its place on the host.
    fn find_segment(
        &mut self,
        scope: &mut Scope<'_, '_>,
        attempt: Attempt,
    ) -> Faults<(Range<u64>, *mut u8)> {
        let (window, kernel) = (window_of(attempt.address), scope.grid.kernel);
        let segments = match window {
            SHARED => &mut *scope.shared,
            LOCAL => &mut self.threads[attempt.lane].memory,
            WORKSPACE => &mut scope.grid.workspace,
            _ => &mut scope.grid.arguments,
        };
        let Some((index, place, len)) = segments.nearest(attempt.address as u32) else {
            return Err(self.out_of_bounds(attempt, None));
        };
        let start = window + segment_address(index);
        let addresses = start..start + len as u64;
        if start <= attempt.address && attempt.address + attempt.len <= addresses.end {
            return Ok((addresses, place));
        }
        let what = match (window, index) {
            (SHARED, 0) => "dynamic shared memory".into(),
            (SHARED, _) => format!("shared variable `{}`", kernel.shared[index - 1].0),
            (LOCAL, _) if index % 2 == 1 => "local memory".into(),
            (WORKSPACE, _) => "the grid's workspace".into(),
            _ => "parameters".to_owned(),
        };
        Err(self.out_of_bounds(attempt, Some((&what, addresses))))
    }

    fn missed(&self, scope: &Scope<'_, '_>, attempt: Attempt, miss: Miss) -> Box<Fault> {
        match miss {
            Miss::Freed => {
                let what = format!("uses freed memory: {}", attempt.describe());
                self.fault(attempt.lane, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what)
            }
            Miss::Outside => self.out_of_bounds(
                attempt,
                scope.grid.global.nearest(attempt.address).map(|it| ("a buffer", it)),
            ),
        }
    }

    /// Checks an access of `len` bytes, a power of two, by each of the lanes. Their places are aligned for it up to
    /// eight bytes, and last until a function is called or returns.
    fn locate(
        &mut self,
        scope: &mut Scope<'_, '_>,
        (space, addresses): (Space, &Lanes),
        (len, mode): (u64, Mode),
        mut rest: Mask,
        places: &mut Places,
    ) -> Faults {
        while let Some(lane) = lanes(rest).next() {
            let attempt = Attempt { lane, address: addresses[lane], len, mode };
            if attempt.address & (len - 1) != 0 {
                let what = format!("makes a misaligned access: {}", attempt.describe());
                return Err(self.fault(lane, CUresult::CUDA_ERROR_MISALIGNED_ADDRESS, what));
            }
            let window = window_of(attempt.address);
            let is_segment = match window {
                SHARED | LOCAL => space != Space::Global,
                ARGUMENTS => mode == Mode::Read,
                _ => window == WORKSPACE,
            };
            let (bounds, place, mut footprint) = if is_segment {
                self.find_segment(scope, attempt).map(|(bounds, place)| (bounds, place, None))?
            } else {
                match scope.grid.global.find(attempt.address, len, mode) {
                    Ok((bounds, footprint)) => {
                        let place = ptr::with_exposed_provenance_mut(bounds.start as usize);
                        (bounds, place, Some(footprint))
                    }
                    Err(miss) => return Err(self.missed(scope, attempt, miss)),
                }
            };
            // The lanes that follow are mostly in the same place, but each has local memory of its own.
            let last_offset = bounds.end - bounds.start - len;
            for lane in lanes(if window == LOCAL { 1 << lane } else { rest }) {
                let offset = addresses[lane].wrapping_sub(bounds.start);
                if offset > last_offset || addresses[lane] & (len - 1) != 0 {
                    break;
                }
                if let Some(footprint) = &mut footprint {
                    footprint.add(addresses[lane], len);
                }
                places[lane] = place.wrapping_add(offset as usize);
                rest &= rest - 1;
            }
        }
        Ok(())
    }

    fn places(
        &mut self,
        scope: &mut Scope<'_, '_>,
        access: &Access,
        (count, mode): (usize, Mode),
        mask: Mask,
    ) -> Faults<Places> {
        let (mut addresses, mut places) = (self.registers[access.base], [ptr::null_mut(); WARP]);
        let (window, kept) = window(access.space, addresses[mask.trailing_zeros() as usize]);
        for address in &mut addresses {
            *address = window | address.wrapping_add(access.offset) & kept;
        }
        let len = (count * access.ty.bytes()) as u64;
        self.locate(scope, (access.space, &addresses), (len, mode), mask, &mut places)?;
        Ok(places)
    }

    pub(super) fn load(
        &mut self,
        scope: &mut Scope<'_, '_>,
        access: &Access,
        to: &[Register],
        mask: Mask,
    ) -> Faults {
        let (places, ty) = (self.places(scope, access, (to.len(), Mode::Read), mask)?, access.ty);
        for (index, &to) in to.iter().enumerate() {
            let to = &mut self.registers[to];
            with_atomic!(ty.bytes(), Atomic => for lane in lanes(mask) {
                // SAFETY: `locate` has found room for all the elements there, and checked their alignment.
                let element = unsafe { &*places[lane].cast::<Atomic>().add(index) };
                to[lane] = ty.extend(element.load(Acquire).into());
            });
        }
        self.polls += u32::from(access.may_poll);
        Ok(())
    }

    pub(super) fn store(
        &mut self,
        scope: &mut Scope<'_, '_>,
        access: &Access,
        from: &[Register],
        mask: Mask,
    ) -> Faults {
        let places = self.places(scope, access, (from.len(), Mode::Write), mask)?;
        for (index, &from) in from.iter().enumerate() {
            let from = &self.registers[from];
            with_atomic!(access.ty.bytes(), Atomic => for lane in lanes(mask) {
                // SAFETY: as in `load`.
                let element = unsafe { &*places[lane].cast::<Atomic>().add(index) };
                element.store(from[lane] as _, Release);
            });
        }
        Ok(())
    }

    pub(super) fn atomic(
        &mut self,
        scope: &mut Scope<'_, '_>,
        access: &Access,
        [to, a, b]: [Register; 3],
        update: &Scalar<3>,
        mask: Mask,
    ) -> Faults {
        let places = self.places(scope, access, (1, Mode::Atomic), mask)?;
        let mut is_idle = false;
        with_atomic!(access.ty.bytes(), Atomic => for lane in lanes(mask) {
            // SAFETY: as in `load`.
            let element = unsafe { &*places[lane].cast::<Atomic>() };
            let [a, b] = [a, b].map(|it| self.registers[it][lane]);
            let mut old = element.load(SeqCst);
            loop {
                let new = update([old.into(), a, b]) as _;
                is_idle |= new == old;
                match element.compare_exchange(old, new, SeqCst, SeqCst) {
                    Ok(_) => break,
                    Err(changed) => old = changed,
                }
            }
            self.registers[to][lane] = old.into();
        });
        // One that changes nothing is how a thread waits for a lock or a counter.
        self.polls += u32::from(is_idle && to != SINK);
        Ok(())
    }

    /// Loads an integer of `len` bytes for one lane, from a generic address.
    pub(super) fn read(
        &mut self,
        scope: &mut Scope<'_, '_>,
        lane: usize,
        address: u64,
        len: u64,
    ) -> Faults<u64> {
        let mut places = [ptr::null_mut(); WARP];
        self.locate(
            scope,
            (Space::Generic, &[address; WARP]),
            (len, Mode::Read),
            1 << lane,
            &mut places,
        )?;
        Ok(with_atomic!(len, Atomic => {
            // SAFETY: as in `load`.
            let element = unsafe { &*places[lane].cast::<Atomic>() };
            element.load(Acquire).into()
        }))
    }
}
