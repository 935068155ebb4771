//! The process's staging threads.
//!
//! They only ever help. The caller does the same work, and does not wait for a helper that has not
//! begun. So a copy ends even if every helper is busy with another, or there are none.
#![allow(unsafe_code)]

use std::{
    mem, process,
    sync::{Arc, LazyLock, PoisonError, RwLock},
    thread,
};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// On a server whose cores each copy 4 GB/s, these fill the link.
const MOST_THREADS: usize = 16;

/// How many threads share a large copy, the caller included.
static THREAD_COUNT: LazyLock<usize> = LazyLock::new(|| {
    thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS))
});

/// With the process that it runs in, which a forked child is not.
static POOL: LazyLock<Option<(ThreadPool, u32)>> = LazyLock::new(|| {
    let builder = ThreadPoolBuilder::new().thread_name(|index| format!("cuda-staging-{index}"));
    Some((builder.num_threads((*THREAD_COUNT - 1).max(1)).build().ok()?, process::id()))
});

/// Helpers hold the read lock while they work.
type Offer = RwLock<Option<&'static (dyn Fn() + Sync)>>;

/// Waking a thread takes microseconds, so each helper wakes some of the others.
fn recruit(pool: &'static ThreadPool, offer: &Arc<Offer>, count: usize) {
    for count in [count.div_ceil(2), count / 2].into_iter().filter(|&count| count > 0) {
        let offer = offer.clone();
        pool.spawn(move || {
            if let Ok(work) = offer.try_read()
                && let Some(work) = *work
            {
                recruit(pool, &offer, count - 1);
                work();
            }
        });
    }
}

/// Runs `own`, and meanwhile `help` on up to `threads - 1` others. That must not panic.
pub(crate) fn share<T>(threads: usize, help: &(dyn Fn() + Sync), own: impl FnOnce() -> T) -> T {
    let helpers = threads.min(*THREAD_COUNT).saturating_sub(1);
    let pool = (helpers > 0).then(|| POOL.as_ref()).flatten();
    let Some((pool, _)) = pool.filter(|(_, id)| *id == process::id()) else { return own() };
    // SAFETY: helpers use the reference only under the read lock, and the guard takes it away under
    // the write lock before this returns or unwinds.
    let help = unsafe { mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(help) };
    let offer = scopeguard::guard(Arc::new(RwLock::new(Some(help))), |offer| {
        *offer.write().unwrap_or_else(PoisonError::into_inner) = None;
    });
    recruit(pool, &offer, helpers);
    own()
}

/// Until the result is dropped, this thread's sleeps end when they should, and not 50 µs later. It is for the library's own threads.
pub(crate) fn wake_on_time() -> impl Sized {
    let allow = |_nanoseconds: libc::c_ulong| {
        // SAFETY: it changes only a setting of this thread, to its default if that is 0.
        #[cfg(target_os = "linux")]
        let _ = unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, _nanoseconds) };
    };
    allow(1000);
    scopeguard::guard(0, allow)
}
