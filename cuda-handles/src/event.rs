//! Events.
#![allow(unsafe_code)]

use std::{ptr, time::Duration};

use cuda_sys::{CUevent, CUevent_flags, CUevent_st, CUresult, Driver};

use crate::{
    base::{
        custody::{Custody, expect_handle},
        error::{Error, ErrorKind, Result},
        this_thread,
    },
    context::{Context, ownership::Ownership},
    effects::{access::Patience, failure::Failure},
    ownership::{
        handle::{Closed, Handle, Raw, Resource},
        owner::Owner,
    },
};

/// A point in a stream that the host and other streams can wait for. Until it is first recorded
/// it counts as done.
#[derive(Clone, Debug)]
pub struct Event(Handle<Inner>);

struct Inner {
    raw: Raw<CUevent_st>,
    /// Or not known to be untimed.
    timed: bool,
    ownership: Ownership,
    context: Context,
}

impl Resource for Inner {
    const NAME: &'static str = "event";

    fn destroy(self) -> Result<()> {
        self.context.streams().failures.forget(self.raw.0.addr());
        // SAFETY: this is the event's last owner. The driver keeps it for work that is queued.
        self.ownership.end(&self.context, |driver| unsafe { driver.cuEventDestroy(self.raw.0) })
    }
}

/// A context must be current.
pub(crate) fn create(driver: &Driver, timed: bool) -> Result<Raw<CUevent_st>> {
    let flags = if timed {
        CUevent_flags::CU_EVENT_DEFAULT
    } else {
        CUevent_flags::CU_EVENT_DISABLE_TIMING
    };
    let mut raw = ptr::null_mut();
    // SAFETY: `raw` is a valid place.
    unsafe { driver.cuEventCreate(&mut raw, flags.0) }?;
    Ok(Raw(raw))
}

/// Returns whether the event is done, having waited for it if `patience` says so.
///
/// # Safety
/// `event` is a live event of `context`.
pub(crate) unsafe fn reach(context: &Context, event: CUevent, patience: Patience) -> Result<bool> {
    context
        .enter_relaxed(|driver| {
            let outcome = match patience {
                Patience::Wait => {
                    this_thread::may_block()?;
                    // SAFETY: the caller's promise.
                    unsafe { driver.cuEventSynchronize(event) }
                }
                // SAFETY: the caller's promise.
                Patience::Poll => unsafe { driver.cuEventQuery(event) },
            };
            match outcome {
                Err(error) if error.code() == Some(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
                outcome => Ok(outcome.map(|()| true)?),
            }
        })
        .inspect_err(|error| context.note_fault(error))
}

impl Event {
    /// An event that keeps no time, which is the cheaper kind.
    pub fn new(context: &Context) -> Result<Self> {
        Self::create(context, false)
    }

    /// An event for [`elapsed_since`](Self::elapsed_since).
    pub fn timed(context: &Context) -> Result<Self> {
        Self::create(context, true)
    }

    fn create(context: &Context, timed: bool) -> Result<Self> {
        let raw = context
            .enter(|driver| create(driver, timed))
            .map_err(|error| error.reporting("create an event"))?;
        Ok(Self(Handle::new(Inner {
            raw,
            timed,
            ownership: Ownership::MADE,
            context: context.clone(),
        })))
    }

    /// Another library's event.
    ///
    /// # Safety
    /// `raw` is an event of `context`. If it is borrowed, it lives as long as the owner. If it is
    /// adopted, nothing else destroys it.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUevent,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let ownership = Ownership::begin(custody, context);
        expect_handle(raw).map_err(|error| error.reporting("take a raw event"))?;
        Ok(Self(Handle::new(Inner {
            raw: Raw(raw),
            timed: true,
            ownership,
            context: context.clone(),
        })))
    }

    /// Whether the work before the last record has finished.
    pub fn is_done(&self) -> Result<bool> {
        self.reach(Patience::Poll)
    }

    /// Blocks until the work before the last record has finished.
    ///
    /// # Errors
    /// A device fault, or an unreported failure of a host callback before a stream's record of
    /// this.
    pub fn wait(&self) -> Result<()> {
        self.reach(Patience::Wait).map(drop)
    }

    fn reach(&self, patience: Patience) -> Result<bool> {
        let reach = || {
            this_thread::may_call_driver()?;
            patience.expect_allowed(this_thread::expect_not_capturing_strictly)?;
            let runs = self.context().streams().failures.before(self.as_raw().addr());
            // SAFETY: `self` keeps the event alive.
            let is_done = unsafe { reach(self.context(), self.as_raw(), patience) }?;
            if is_done {
                Failure::report(runs.iter().filter_map(|run| run.failure()))?;
            }
            Ok(is_done)
        };
        reach().map_err(|error: Error| error.reporting("wait for an event"))
    }

    /// The device's time from `earlier` to this event, or zero if that came later. Both must be
    /// [`timed`](Self::timed), recorded and done.
    pub fn elapsed_since(&self, earlier: &Event) -> Result<Duration> {
        let measure = |driver: &Driver| {
            self.context().expect_same(earlier.context().id(), "the earlier event")?;
            if !(self.0.timed && earlier.0.timed) {
                let cause = "an event keeps no time; make both with `Event::timed`";
                return Err(Error::new(ErrorKind::InvalidArgument, cause));
            }
            let mut millis = 0.0;
            // SAFETY: both events are alive, and `millis` is a valid place.
            unsafe { driver.cuEventElapsedTime(&mut millis, earlier.as_raw(), self.as_raw()) }
                .map_err(|error| {
                    Error::from(error).explained("both must be timed, recorded and done")
                })?;
            Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
        };
        self.context().enter_relaxed(measure).map_err(|error| error.reporting("time two events"))
    }

    /// The context that the event belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Keeps the event alive.
    pub fn owner(&self) -> Owner {
        self.0.owner(0)
    }

    /// The driver's handle, valid while this one exists.
    pub fn as_raw(&self) -> CUevent {
        self.0.raw.0
    }

    /// Destroys the event now if nothing else holds it, and reports the driver's error.
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}
