//! Waiting for what can only be asked about.

use std::{
    thread,
    time::{Duration, Instant},
};

/// How long to sleep before asking again about work that has been awaited for this long. That makes
/// a long wait 3% longer, and takes next to no processor time.
pub(crate) fn pause_after(awaited: Duration) -> Duration {
    (awaited / 32).clamp(Duration::from_micros(10), Duration::from_millis(1))
}

/// Sleeps until `poll` gives a value, or `deadline` has passed.
pub(crate) fn poll_until<T>(
    deadline: Option<Instant>,
    mut poll: impl FnMut() -> Option<T>,
) -> Option<T> {
    let start = Instant::now();
    loop {
        let value = poll();
        if value.is_some() || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return value;
        }
        thread::sleep(pause_after(start.elapsed()));
    }
}
