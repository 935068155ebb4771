//! The C entry points, and how each finds its simulator.
//!
//! A function pointer carries no data, and some of the driver's functions take no handle. So each
//! entry exists once for each of a fixed number of slots, and a simulator takes a slot.

mod table;

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::{Arc, Mutex, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use cuda_sys::{CUresult, Driver, Error, Version};

use self::table::lookup;
use crate::{
    call::{self, Call, Needs},
    objects::Outcome,
    state::Shared,
};

const PATIENCE: Duration = Duration::from_secs(30);

static SLOTS: [Mutex<Weak<Shared>>; LOOKUPS.len()] = [const { Mutex::new(Weak::new()) }; 64];

macro_rules! lookups {
    ($($slot:literal)*) => { [$(lookup::<$slot>),*] };
}

const LOOKUPS: [fn(&str) -> *mut c_void; 64] = lookups!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
    32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
);

pub(crate) fn driver(shared: &Arc<Shared>) -> Result<Driver, Error> {
    let start = Instant::now();
    let take = |slot: &Mutex<Weak<Shared>>| {
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        (slot.strong_count() == 0).then(|| *slot = Arc::downgrade(shared)).is_some()
    };
    let slot = loop {
        match SLOTS.iter().position(take) {
            Some(slot) => break slot,
            None if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(1)),
            None => return Err(Error::NoDriver(format!("{} simulators are in use", SLOTS.len()))),
        }
    };
    let shared = shared.clone();
    let lookup = move |name: &CStr, version: Version| {
        if version > shared.options.version && name != c"cuDriverGetVersion" {
            return ptr::null_mut();
        }
        LOOKUPS[slot](&format!("PFN_{}_v{}", name.to_string_lossy(), version.as_raw()))
    };
    // SAFETY: each entry is checked against the typedef that it is found by, and the look-up holds
    // the simulator and so its slot.
    unsafe { Driver::from_lookup(lookup) }
}

fn enter(
    slot: usize,
    function: &'static str,
    needs: Needs,
    body: &mut dyn FnMut(&mut Call<'_>) -> Outcome,
) -> CUresult {
    let shared = SLOTS[slot].lock().unwrap_or_else(PoisonError::into_inner).upgrade();
    shared.map_or(CUresult::CUDA_ERROR_DEINITIALIZED, |shared| {
        call::dispatch(&shared, function, needs, body)
    })
}
