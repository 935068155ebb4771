//! Ends the process if the run hangs.

use std::{
    process,
    sync::{
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

/// Runs `work`, and aborts if `done` stands still for as long as `patience` before that has returned or
/// unwound. The thread that watches calls nothing of the library, so no hang can take it along.
pub fn watched<T>(done: &AtomicUsize, patience: Duration, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_alive, end) = mpsc::channel::<()>();
        scope.spawn(move || {
            let (mut latest, mut since) = (0, Instant::now());
            while end.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                let now = done.load(Relaxed);
                if now > latest {
                    (latest, since) = (now, Instant::now());
                } else if since.elapsed() > patience {
                    eprintln!("the run has hung for {patience:?}, after {now} operations");
                    process::abort();
                }
            }
        });
        work()
    })
}
