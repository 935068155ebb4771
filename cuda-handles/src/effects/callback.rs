//! Rust closures that the driver calls on one of its threads.
#![allow(unsafe_code)]

use std::{
    any::Any,
    collections::VecDeque,
    ffi::c_void,
    fmt,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex, Weak},
};

use cuda_sys::{CUDA_HOST_NODE_PARAMS, CUgraphNodeParams, CUgraphNodeType};

use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        sync::lock,
        this_thread::{self, ThreadKind},
        unwind::{Contained, contain},
    },
    bytes::span::AccessMode,
    effects::access::Access,
    ownership::owner::Owner,
};

/// What the closures that this library calls return, so that `?` takes any error in them.
pub type CallbackResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// How many failures a callback keeps from another library's launches, which nobody may ever
/// collect.
const MAX_STRAY_FAILURES: u64 = 64;

type Closure = dyn Fn(&CallbackScope) -> CallbackResult + Send + Sync;

/// A closure for a host node or `cuLaunchHostFunc`, with the pinned memory that it uses.
///
/// It may run many times, and on several threads at once. It must not call CUDA: calls into this
/// library give [`ErrorKind::WrongThread`], and dropping handles is fine.
#[derive(Clone)]
pub struct Callback(Arc<Inner>);

struct Inner {
    body: Arc<Body>,
    tally: Arc<Runs>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        lock(&self.body.spare).push(self.tally.clone());
    }
}

struct Body {
    closure: Contained<Box<Closure>>,
    scope: CallbackScope,
    /// The tallies that no callback has now. So each lives as long as the body.
    spare: Mutex<Vec<Arc<Runs>>>,
}

/// What the driver has a pointer to.
struct Runs {
    body: Weak<Body>,
    outcomes: Mutex<Outcomes>,
}

/// Counts a callback's runs, from 1.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Run(u64);

/// A run is not told which submission it belongs to. So both are counted and matched by number,
/// which is exact if runs come in the order of their submissions, as those of one executable do.
#[derive(Default)]
struct Outcomes {
    submitted: Run,
    ran: Run,
    collected: Run,
    failures: VecDeque<(Run, String)>,
}

/// A running callback's way to the pinned memory that it declared.
///
/// It copies and gives no references, since work on another stream may be using the same bytes.
#[derive(Debug)]
pub struct CallbackScope {
    declared: Vec<Access>,
}

fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or(panic.downcast_ref::<String>().map(String::as_str));
    format!("panicked: {}", text.unwrap_or("(no message)"))
}

unsafe extern "C" fn trampoline(tally: *mut c_void) {
    // SAFETY: whoever queued `Callback::params` keeps the body alive until it has run, and so the
    // tally.
    unsafe { &*tally.cast::<Runs>() }.run();
}

impl Runs {
    fn run(&self) {
        let Some(body) = self.body.upgrade() else { return };
        let this_thread = this_thread::assume(ThreadKind::Callback);
        let Body { closure, scope, .. } = &*body;
        let run = || closure(scope).err().map(|error| format!("failed: {error}"));
        let failure = panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            let description = describe(&*panic);
            contain(|| drop(panic));
            Some(description)
        });
        let outcomes = &mut *lock(&self.outcomes);
        outcomes.ran.0 += 1;
        let awaited = outcomes.submitted.0.saturating_sub(outcomes.collected.0);
        if (outcomes.failures.len() as u64) < awaited + MAX_STRAY_FAILURES {
            outcomes.failures.extend(failure.map(|failure| (outcomes.ran, failure)));
        }
        this_thread::assume(this_thread);
    }
}

impl Callback {
    /// A callback that may copy from and to the `declared` ranges.
    pub fn new(
        declared: Vec<Access>,
        closure: impl Fn(&CallbackScope) -> CallbackResult + Send + Sync + 'static,
    ) -> Self {
        let scope = CallbackScope { declared };
        let closure = Contained::new(Box::new(closure) as Box<Closure>);
        Self::of(Arc::new(Body { closure, scope, spare: Mutex::default() }))
    }

    fn of(body: Arc<Body>) -> Self {
        let spare = lock(&body.spare).pop();
        let tally = spare.unwrap_or_else(|| {
            Arc::new(Runs { body: Arc::downgrade(&body), outcomes: Mutex::default() })
        });
        *lock(&tally.outcomes) = Outcomes::default();
        Self(Arc::new(Inner { body, tally }))
    }

    /// The same closure with a count of its own, for runs that can overtake this one's. The
    /// [`owner`](Self::owner) of either keeps the [`params`](Self::params) of both valid.
    #[doc(hidden)]
    #[must_use]
    pub fn separate(&self) -> Self {
        Self::of(self.0.body.clone())
    }

    /// The function and its argument, for the driver. Each submission that runs them names one
    /// [`HostEffects::of_callback`](crate::HostEffects::of_callback) for each run, and a graph
    /// that has them holds this callback's [`owner`](Self::owner).
    pub fn params(&self) -> CUDA_HOST_NODE_PARAMS {
        let data = Arc::as_ptr(&self.0.tally).cast_mut().cast();
        CUDA_HOST_NODE_PARAMS { fn_: Some(trampoline), userData: data }
    }

    /// The same, for `cuGraphAddNode`.
    pub fn node_params(&self) -> CUgraphNodeParams {
        let (host, type_) = (self.params(), CUgraphNodeType::CU_GRAPH_NODE_TYPE_HOST);
        let mut params = CUgraphNodeParams { type_, ..Default::default() };
        params.__bindgen_anon_1.host.fn_ = host.fn_;
        params.__bindgen_anon_1.host.userData = host.userData;
        params
    }

    /// Keeps the callback alive.
    pub fn owner(&self) -> Owner {
        Owner::new(self.0.clone())
    }

    pub(crate) fn declared(&self) -> &[Access] {
        &self.0.body.scope.declared
    }

    pub(crate) fn has_run(&self, run: Run) -> bool {
        lock(&self.0.tally.outcomes).ran >= run
    }

    /// For a submission that has just been queued.
    pub(crate) fn expect_run(&self) -> Run {
        let submitted = &mut lock(&self.0.tally.outcomes).submitted;
        submitted.0 += 1;
        *submitted
    }

    /// For a submission that has finished: how its run failed, if it did.
    pub(crate) fn collect(&self, run: Run) -> Option<String> {
        let outcomes = &mut *lock(&self.0.tally.outcomes);
        outcomes.collected.0 += 1;
        // Another library's launches are not counted. A failure is better misplaced than lost.
        let takes_any = outcomes.ran < run || outcomes.collected == outcomes.submitted;
        let exact = outcomes.failures.iter().position(|&(failed, _)| failed == run);
        outcomes.failures.remove(exact.or(takes_any.then_some(0))?).map(|(_, failure)| failure)
    }
}

impl PartialEq for Callback {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callback").field("declared", &self.declared()).finish_non_exhaustive()
    }
}

impl CallbackScope {
    pub(crate) fn expect_declared(&self, access: &Access) -> Result<()> {
        if self.declared.iter().any(|declared| declared.covers(access)) {
            return Ok(());
        }
        let verb = if access.mode() == AccessMode::Read { "reads" } else { "writes" };
        let cause = format!("the callback did not declare that it {verb} this pinned memory");
        Err(Error::new(ErrorKind::InvalidArgument, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_that_nobody_awaits_do_not_pile_up_and_no_other_is_lost() {
        let callback = Callback::new(Vec::new(), |_| Err("always".into()));
        let runs = Vec::from_iter((0..200).map(|_| callback.expect_run()));
        (0..1000).for_each(|_| callback.0.tally.run());
        assert!(runs.into_iter().all(|run| callback.collect(run).is_some()));
        assert_eq!(lock(&callback.0.tally.outcomes).failures.len() as u64, MAX_STRAY_FAILURES);
    }
}
