//! Makes one call fail: in the simulator, or in a table of functions in front of any driver.

use std::{
    cell::Cell,
    ffi::*,
    ptr,
    sync::{LazyLock, Mutex, PoisonError},
};

use cuda_graph::{Fill, Result, flush, handles, sys::*};
use cuda_sim::{Options, Sim};
use cuda_suite::{
    Outcome, Rig, await_nothing_left, on_sim, run_on, simulator, test_driver, wants_gpu,
};

use crate::FAILURE;

pub trait Injector {
    /// This thread's call after the next so many will give [`FAILURE`] and do nothing.
    fn arm(&self, calls: usize);

    /// Returns whether the failure has struck.
    fn disarm(&self) -> bool;
}

/// Runs `operation` with its call after the first so many failing, and also returns whether it has made that call.
pub fn failing<T>(
    injector: &dyn Injector,
    calls: usize,
    operation: impl FnOnce() -> Result<T>,
) -> (Result<T>, bool) {
    injector.arm(calls);
    let (outcome, has_struck) = (operation(), injector.disarm());
    assert!(has_struck || outcome.is_ok(), "it fails by itself: {:?}", outcome.err());
    (outcome, has_struck)
}

/// Runs a test on a GPU if `CUDA_SUITE_BACKEND` says so, and else on a new simulator, where any call can fail.
pub fn on_driver(test: impl FnOnce(&Rig, &dyn Injector) -> Outcome) {
    if wants_gpu() {
        on_wrapper(test);
    } else {
        on_sim(Options::default(), |t, sim| test(t, sim));
    }
}

impl Injector for Sim {
    fn arm(&self, calls: usize) {
        self.fail_after(calls, FAILURE);
    }

    fn disarm(&self) -> bool {
        self.cancel_failures() == 0
    }
}

struct Wrapper;

static WRAPPED: Mutex<Option<Driver>> = Mutex::new(None);

fn wrapped() -> Driver {
    WRAPPED.lock().unwrap().clone().expect("no call comes before `wrap`")
}

thread_local! {
    static CALLS_LEFT: Cell<Option<usize>> = const { Cell::new(None) };
}

impl Injector for Wrapper {
    fn arm(&self, calls: usize) {
        CALLS_LEFT.set(Some(calls));
    }

    fn disarm(&self) -> bool {
        CALLS_LEFT.take().is_none()
    }
}

/// Most calls are these, which surround the others and change only the calling thread. Sparing them saves
/// much of a sweep's time.
const SPARED: [&str; 4] =
    ["cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"];

fn strikes(function: &str) -> bool {
    let Some(left) = CALLS_LEFT.get().filter(|_| !SPARED.contains(&function)) else { return false };
    CALLS_LEFT.set(left.checked_sub(1));
    left == 0
}

macro_rules! entries {
    ($($entry:ident = $function:ident @ $version:literal as $typedef:ident($($arg:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        fn lookup(name: &CStr, version: Version) -> *mut c_void {
            let (name, version, driver) = (name.to_str().unwrap(), version.as_raw(), wrapped());
            $(
                unsafe extern "C" fn $entry($($arg: $type),*) -> CUresult {
                    if strikes(stringify!($function)) {
                        return FAILURE;
                    }
                    // SAFETY: these are the caller's arguments.
                    unsafe { wrapped().table().$entry.unwrap()($($arg),*) }
                }
                if version == $version && name == stringify!($function) && driver.table().$entry.is_some() {
                    return $entry as *mut c_void;
                }
            )*
            ptr::null_mut()
        }
    };
}
include!("../../../cuda-sys/src/generated/table.rs");

/// A table of functions in front of `driver`, until this is called again.
fn wrap(driver: &Driver) -> Driver {
    *WRAPPED.lock().unwrap() = Some(driver.clone());
    // SAFETY: each function has the signature of its entry in the table, and calls that or fails.
    unsafe { Driver::from_lookup(lookup) }.unwrap()
}

/// As [`on_driver`], but the [`SPARED`] calls never fail.
pub fn on_wrapper(test: impl FnOnce(&Rig, &dyn Injector) -> Outcome) {
    // Making a GPU's context anew would take longer than most tests.
    static GPU: LazyLock<handles::Context> =
        LazyLock::new(|| handles::Context::new(&wrap(&test_driver()), 0).unwrap());
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if wants_gpu() {
        return run_on(GPU.driver(), |t| test(t, &Wrapper));
    }
    assert!(
        !TURN.is_poisoned(),
        "an earlier test has failed, and its context can still call the wrapper"
    );
    let sim = simulator(Options::default());
    run_on(&wrap(sim.driver()), |t| test(t, &Wrapper));
    await_nothing_left(&sim);
    // No call of the cleanup thread may be left for the next simulator.
    flush().unwrap();
}

#[test]
fn the_wrapper_fails_calls_and_passes_on_the_others() {
    on_wrapper(|t, injector| {
        let word = t.word(1)?;
        let (outcome, _) = failing(injector, 0, || t.stream.submit(Fill::new(&word, 2)?));
        assert_eq!((outcome.unwrap_err().code(), word.to_vec()?), (Some(FAILURE), vec![1]));
        let (outcome, has_struck) =
            failing(injector, 100, || t.stream.submit(Fill::new(&word, 3)?));
        assert_eq!((outcome.is_ok(), has_struck, word.to_vec()?), (true, false, vec![3]));
        Ok(())
    });
}
