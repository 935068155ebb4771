//! Executable graphs.
#![allow(unsafe_code)]

pub(crate) mod launches;
mod refusal;
mod teardown;

use std::{
    mem, ptr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use cuda_sys::{
    CUDA_GRAPH_INSTANTIATE_PARAMS, CUgraphExec, CUgraphExec_st, CUgraphExecUpdateResultInfo,
    CUgraphInstantiate_flags, CUgraphInstantiateResult as Instantiate, CUresult, CUstream, Driver,
};

use self::refusal::{instantiation_cause, update_cause};
pub use self::{
    refusal::Refusal,
    teardown::{Remains, Shape, Spare, Teardown},
};
use crate::{
    base::{
        custody::{Custody, expect_handle},
        error::{Error, ErrorKind, Result},
        sync::lock,
        this_thread,
    },
    bytes::span::{Reach, Span},
    context::{Context, ownership::Ownership},
    effects::{HostEffects, access::Patience},
    exec::launches::{LaunchLog, Launches},
    graph::{Graph, GraphEditor},
    ownership::{
        handle::{Closed, Handle, Raw},
        owner::Owner,
    },
    stream::{DefaultLauncher, InCapture, Load, Stream, Submission},
};

/// An executable graph. It holds what was attached to its source, and not the source itself.
/// Launches in flight hold all of that in turn, so it can be dropped at any time.
#[derive(Clone, Debug)]
pub struct Executable(Handle<Inner>);

struct Inner {
    raw: Raw<CUgraphExec_st>,
    /// The driver's executables are not thread safe.
    in_use: Arc<Mutex<Launches>>,
    /// Whether the raw handle is known elsewhere, so that there may be launches beyond those.
    is_lent: Arc<AtomicBool>,
    default_launcher: OnceLock<DefaultLauncher>,
    teardown: Teardown,
    remains: Mutex<Remains>,
    ownership: Ownership,
    context: Context,
}

const UNCAPTURABLE: InCapture =
    InCapture::Refuse("an executable cannot be captured; embed its graph");

impl Executable {
    /// Instantiates a locked graph. If this fails, no executable is left behind.
    pub fn instantiate(
        graph: &GraphEditor<'_>,
        flags: CUgraphInstantiate_flags,
        teardown: Teardown,
    ) -> Result<Self, Refusal> {
        // An upload would go to the default stream.
        let flags = flags.0 & !CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD.0;
        let mut params =
            CUDA_GRAPH_INSTANTIATE_PARAMS { flags: flags.into(), ..Default::default() };
        let mut raw = ptr::null_mut();
        // SAFETY: the graph is alive and locked, and both places are valid.
        let outcome = graph.context().enter_relaxed(|driver| unsafe {
            let call =
                || driver.cuGraphInstantiateWithParams(&mut raw, graph.as_raw(), &mut params);
            Ok(graph.context().changing_lineage(call)?)
        });
        let exec = (outcome.is_ok() && !raw.is_null()).then(|| {
            let in_use = Arc::<Mutex<Launches>>::default();
            graph.note_exec(Arc::downgrade(&in_use) as _);
            Self(Handle::new(Inner {
                raw: Raw(raw),
                in_use,
                is_lent: Arc::default(),
                default_launcher: OnceLock::new(),
                teardown,
                remains: Mutex::default(),
                ownership: Ownership::MADE,
                context: graph.context().clone(),
            }))
        });
        // The call can succeed and yet report a failure here.
        let result = params.result_out;
        let error = match (outcome, exec) {
            (_, Some(exec)) if result == Instantiate::CUDA_GRAPH_INSTANTIATE_SUCCESS => {
                return Ok(exec);
            }
            (Err(error), _) => error,
            _ => Error::new(ErrorKind::Driver, format!("instantiation gave result {}", result.0)),
        };
        Err(Refusal::new(error, instantiation_cause(result), params.hErrNode_out))
    }

    /// Another library's executable. Each launch through the result holds the owner. One that is
    /// adopted is destroyed [when idle](Teardown::WhenIdle).
    ///
    /// # Safety
    /// `raw` is an executable of `context`, and the owner keeps alive all that it uses. That is no
    /// guarded pinned memory and no [`Callback`](crate::Callback). No other thread uses it, or
    /// destroys its graph, during a call on the result or its destruction. If it is borrowed, it
    /// lives as long as the owner. If it is adopted, nothing else destroys it.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUgraphExec,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let ownership = Ownership::begin(custody, context);
        expect_handle(raw).map_err(|error| error.reporting("take a raw executable"))?;
        let (in_use, remains) = Default::default();
        Ok(Self(Handle::new(Inner {
            raw: Raw(raw),
            in_use,
            is_lent: Arc::new(true.into()),
            default_launcher: OnceLock::new(),
            teardown: Teardown::WhenIdle,
            remains,
            ownership,
            context: context.clone(),
        })))
    }

    /// Queues a launch. If the stream has too many unfinished ones, this first waits for room.
    /// Reads by the host take it to write all memory whose address was given out.
    ///
    /// # Safety
    /// `effects` name all the pinned memory that the nodes use as they are now, and each
    /// [`Callback`](crate::Callback) that they run. Otherwise the launch could race with a guard.
    #[inline]
    pub unsafe fn launch(&self, stream: &Stream, effects: &[HostEffects]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_declared(stream, effects, Reach::UNKNOWN, true) }.map(drop)
    }

    /// As [`launch`](Self::launch), with the memory that the nodes use. Returns whether the stream
    /// had room, which it has if this `waits`.
    ///
    /// # Safety
    /// As for that.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn launch_declared(
        &self,
        stream: &Stream,
        effects: &[HostEffects],
        reach: Reach<'_>,
        waits: bool,
    ) -> Result<bool> {
        let owner = self.0.ownership.owner.as_ref();
        // SAFETY: the caller's promise. Another library's executable is taken to have no user
        // objects.
        unsafe { self.launch_holding(stream, (effects, reach), (owner, owner.is_none()), waits) }
    }

    /// As [`launch_declared`](Self::launch_declared), and has the stream hold `owner` until the
    /// launch has ended.
    ///
    /// # Safety
    /// As for that, and `owner` and the user objects together keep alive all that the nodes use.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn launch_holding(
        &self,
        stream: &Stream,
        (effects, reach): (&[HostEffects], Reach<'_>),
        (owner, has_user_objects): (Option<&Owner>, bool),
        waits: bool,
    ) -> Result<bool> {
        self.context().expect_same(stream.context().id(), "the stream")?;
        if has_user_objects {
            stream.announce_launch(&self.0.default_launcher)?;
        }
        let load = if has_user_objects { Load::Launch } else { Load::BareLaunch };
        let patience = if waits { Patience::Wait } else { Patience::Poll };
        let submission = Submission { capture: UNCAPTURABLE, load, patience, effects, reach };
        let operands = owner.into_iter().map(|owner| (owner.clone(), None));
        let mut doubt = None;
        // SAFETY: the caller vouches that the user objects and the owner hold all that the nodes
        // use, and for the effects. A wait that is left behind by a failed launch uses nothing.
        let has_room = unsafe {
            stream.submit_as(
                submission,
                operands,
                #[inline(always)]
                |driver, raw| self.enqueue(driver, (stream, raw), &mut doubt),
            )
        }?;
        doubt.map_or(Ok(has_room), |error| Err(self.hold_in_doubt(stream, error)))
    }

    /// A launch that fails and may run all the same counts as queued, with its error in `doubt`.
    ///
    /// # Safety
    /// This is the work of a submission to `stream`, whose handle is `raw`.
    #[inline(always)]
    unsafe fn enqueue(
        &self,
        driver: &Driver,
        (stream, raw): (&Stream, CUstream),
        doubt: &mut Option<cuda_sys::Error>,
    ) -> Result<()> {
        let launches = &mut *lock(&self.0.in_use);
        // SAFETY: the executable is alive and locked, and the launch retains its user objects.
        let launched = unsafe {
            for fence in &launches.inherited {
                driver.cuStreamWaitEvent(raw, fence.as_raw(), 0)?;
            }
            driver.cuGraphLaunch(self.0.raw.0, raw)
        };
        match launched {
            Err(e) if e.code() == Some(CUresult::CUDA_ERROR_UNKNOWN) && stream.is_lent() => {
                *doubt = Some(e);
            }
            launched => launched?,
        }
        launches.inherited.clear();
        stream.mark(&mut launches.last);
        Ok(())
    }

    #[inline]
    fn foreign_owner(&self) -> impl Iterator<Item = (Owner, Option<Span>)> {
        self.0.ownership.owner.iter().map(|owner| (owner.clone(), None))
    }

    /// The driver can fail a launch and yet run it, if another library synchronizes the stream just
    /// then. So that one counts as queued, and the stream holds the executable in case the driver
    /// does not.
    #[cold]
    fn hold_in_doubt(&self, stream: &Stream, error: cuda_sys::Error) -> Error {
        let _ = stream.hold([self.0.owner(0)]);
        Error::from(error)
            .explained("it may run all the same, if another thread was in `cuStreamSynchronize` on that stream")
            .advising("have such threads use `Stream::synchronize`")
    }

    /// Queues the transfer to the device that the first launch would otherwise make.
    pub fn upload(&self, stream: &Stream) -> Result<()> {
        self.context().expect_same(stream.context().id(), "the stream")?;
        // An upload maps the memory of allocation nodes.
        self.context().enter_relaxed(|_| {
            let upload =
                Submission { load: Load::Calls(1), ..Submission::of_nothing(UNCAPTURABLE) };
            // SAFETY: the executable is alive and locked, and an upload runs none of its nodes.
            unsafe {
                stream.submit_as(upload, self.foreign_owner(), |driver, raw| {
                    let launches = &mut *lock(&self.0.in_use);
                    driver.cuGraphUpload(self.0.raw.0, raw)?;
                    // It follows the launches before it, and the next follows it.
                    stream.mark(&mut launches.last);
                    Ok(())
                })
            }
            .map(drop)
        })
    }

    /// The launches from here on too.
    #[doc(hidden)]
    pub fn launch_log(&self) -> LaunchLog {
        LaunchLog { launches: self.0.in_use.clone(), is_lent: self.0.is_lent.clone() }
    }

    /// The launches that are queued so far. They outlast the executable.
    #[doc(hidden)]
    pub fn launches(&self) -> Launches {
        if this_thread::is_forked() { Launches::default() } else { lock(&self.0.in_use).clone() }
    }

    /// Makes the next launch follow those of another executable, on whichever stream.
    #[doc(hidden)]
    pub fn follow(&self, earlier: &Launches) -> Result<()> {
        let fences = earlier.fences(self.context())?;
        lock(&self.0.in_use).inherited.extend(fences);
        Ok(())
    }

    /// Takes the place of `earlier`, whose launches it follows and is likely to go on with.
    #[doc(hidden)]
    pub fn succeed(&self, earlier: &Self) -> Result<()> {
        self.follow(&earlier.launches())?;
        if let Some(launcher) = earlier.0.default_launcher.get() {
            self.0.default_launcher.get_or_init(|| launcher.clone());
        }
        Ok(())
    }

    /// Says what is left once the last handle is dropped.
    #[doc(hidden)]
    pub fn set_remains(&self, remains: Remains) {
        if this_thread::is_forked() {
            return mem::forget(remains);
        }
        let old = mem::replace(&mut *lock(&self.0.remains), remains);
        drop(old);
    }

    /// Whether another library has the raw handle.
    #[doc(hidden)]
    pub fn is_lent(&self) -> bool {
        self.0.is_lent.load(Relaxed)
    }

    /// The driver's handle, valid while this one exists. The driver's executables are not thread
    /// safe: see [`edit`](Self::edit).
    pub fn as_raw(&self) -> CUgraphExec {
        self.0.is_lent.store(true, Relaxed);
        self.0.raw.0
    }

    /// Runs `edit` with the context current, and this executable and `graph` locked: an update
    /// reads a graph, or one of its nodes. Within `edit`, a call that locks either again, uses a
    /// stream or waits gives [`ErrorKind::WrongThread`].
    #[inline]
    pub fn edit<T>(
        &mut self,
        graph: &Graph,
        edit: impl FnOnce(&ExecutableEditor<'_>) -> Result<T>,
    ) -> Result<T> {
        self.context().expect_same(graph.context().id(), "the graph")?;
        self.context().enter(|_| {
            // Without a clone, `&mut self` excludes other threads already.
            let lock_shared = || this_thread::expect_unlocked().map(|()| lock(&self.0.in_use));
            let _in_use = self.0.is_shared().then(lock_shared).transpose()?;
            graph.edit_entered(|graph| edit(&ExecutableEditor { raw: self.0.raw.0, graph }))
        })
    }

    /// The context that the executable belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Destroys the executable now if no clone is left, and reports the driver's error. Launches in
    /// flight go on. This can wait for the device: see [`Teardown`].
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}

/// A locked executable and a locked graph, whose context is current.
#[derive(Debug)]
pub struct ExecutableEditor<'a> {
    raw: CUgraphExec,
    graph: &'a GraphEditor<'a>,
}

impl ExecutableEditor<'_> {
    /// Gives every node the parameters that the graph has, and swaps the executable's user objects
    /// for the graph's. Launches in flight keep the old ones. If this fails, nothing has changed.
    pub fn update(&self) -> Result<(), Refusal> {
        let mut info = CUgraphExecUpdateResultInfo::default();
        // SAFETY: both objects are alive and locked, and `info` is a valid place.
        let outcome = self.graph.context().changing_lineage(|| unsafe {
            self.graph.driver().cuGraphExecUpdate(self.raw, self.graph.as_raw(), &mut info)
        });
        outcome.map_err(|error| {
            let mut error = Error::from(error);
            if error.code() == Some(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE) {
                error = error.classified(ErrorKind::UpdateRefused);
            }
            Refusal::new(error, update_cause(info.result), info.errorNode)
        })
    }

    /// The graph that is locked with the executable.
    #[inline]
    pub fn graph(&self) -> &GraphEditor<'_> {
        self.graph
    }

    /// The driver's handle, valid while the executable is locked.
    ///
    /// The driver cannot attach anything to an executable. So whoever changes a node through this
    /// keeps what it uses alive in a payload that was attached to the source: attach an
    /// `Arc<Mutex<Vec<Owner>>>` before instantiating, and push to a clone of it before each change.
    #[inline]
    pub fn as_raw(&self) -> CUgraphExec {
        self.raw
    }
}
