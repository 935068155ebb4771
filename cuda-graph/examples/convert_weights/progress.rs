//! A progress bar, at whose steps an interrupted run stops.
#![allow(unsafe_code)]

use std::{
    io::{self, IsTerminal},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::common::Outcome;

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Turns Ctrl-C and `kill` into an error at the next step, so that the unfinished output is removed.
pub fn catch_interrupts() {
    extern "C" fn note(_: libc::c_int) {
        IS_INTERRUPTED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic, which is safe wherever a signal strikes.
        unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
    }
}

pub struct Bar {
    verb: &'static str,
    done: usize,
    total: usize,
}

impl Bar {
    pub fn new(verb: &'static str, total: usize) -> Self {
        Self { verb, done: 0, total }
    }

    /// On anything but a terminal, only the full bar is drawn.
    pub fn advance(&mut self, bytes: usize) -> Outcome {
        const WIDTH: usize = 40;
        if IS_INTERRUPTED.load(Relaxed) {
            Err("interrupted")?;
        }
        self.done += bytes;
        let Self { verb, done, total } = *self;
        let filled = "#".repeat((done * WIDTH).checked_div(total).unwrap_or(WIDTH));
        let (done_mb, total_mb) = (done as f64 / 1e6, total as f64 / 1e6);
        let bar = format!("{verb:<9}[{filled:<WIDTH$}] {done_mb:.1} of {total_mb:.1} MB");
        match (io::stderr().is_terminal(), done == total) {
            (true, is_full) => eprint!("\r{bar}{}", if is_full { "\n" } else { "" }),
            (false, true) => eprintln!("{bar}"),
            (false, false) => {}
        }
        Ok(())
    }
}
