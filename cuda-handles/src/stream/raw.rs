//! Streams that are shared with another library.
#![allow(unsafe_code)]

use std::{sync::atomic::Ordering, thread};

use cuda_sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUstream};

use super::{Stream, kind::Kind};
use crate::{
    base::{
        custody::Custody,
        error::{Error, ErrorKind, Result},
        this_thread,
    },
    context::{Context, ownership::Ownership},
};

impl Stream {
    /// Another library's stream.
    ///
    /// Null and [`CU_STREAM_LEGACY`] are the default stream, which cannot be captured.
    /// [`CU_STREAM_PER_THREAD`] is that of the calling thread: other threads can wait for its
    /// completions, and get [`WrongThread`](ErrorKind::WrongThread) for all else. These two can
    /// only be borrowed.
    ///
    /// # Safety
    /// `raw` is one of those, or a stream of the context's driver. If it is borrowed, it lives as
    /// long as the owner. If it is adopted, nothing else destroys it.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUstream,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let ownership = Ownership::begin(custody, context);
        let kind = match raw {
            _ if raw.is_null() || raw == CU_STREAM_LEGACY => Kind::Default,
            _ if raw == CU_STREAM_PER_THREAD => Kind::PerThread(thread::current().id()),
            _ => Kind::Explicit,
        };
        let mut priority = 0;
        let checked = context.enter(|driver| {
            let mut its_context = context.as_raw();
            if !kind.is_implicit() {
                // SAFETY: the caller's promise, and both places are valid.
                unsafe {
                    driver.cuStreamGetCtx(raw, &mut its_context)?;
                    driver.cuStreamGetPriority(raw, &mut priority)?;
                }
            } else if ownership.is_ours {
                let cause = "the default and the per-thread stream cannot be adopted; borrow them";
                return Err(Error::new(ErrorKind::InvalidArgument, cause));
            }
            context.expect_raw(its_context)
        });
        checked.map_err(|error| error.reporting("take a raw stream"))?;
        let stream = Self::of(context, raw, kind, priority, ownership);
        stream.lend();
        Ok(stream)
    }

    pub(super) fn lend(&self) {
        if !self.is_lent()
            && !self.0.is_lent.swap(true, Ordering::Relaxed)
            && !this_thread::is_forked()
        {
            self.context().streams().shared.insert(&self.0);
        }
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.0.is_lent.load(Ordering::Relaxed)
    }

    /// Whether it is a per-thread stream, to which no other thread can submit.
    #[doc(hidden)]
    pub fn is_per_thread(&self) -> bool {
        matches!(self.0.kind, Kind::PerThread(_))
    }

    /// The driver's handle, valid while this one exists. Nothing is held for work that is queued on
    /// it other than through [`submit`](Self::submit).
    ///
    /// From here on each submission asks the driver whether the stream is being captured, which
    /// takes about 30 ns.
    pub fn as_raw(&self) -> CUstream {
        self.lend();
        self.0.raw.0
    }
}
