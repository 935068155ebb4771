//! Graph definitions, and the user objects that they retain.
#![allow(unsafe_code)]

pub(crate) mod user_object;

use std::{
    ptr,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cuda_sys::{
    CUgraph, CUgraph_st, CUresult, CUuserObject, CUuserObject_st, CUuserObjectRetain_flags, Driver,
};

use self::user_object::UserObject;
use crate::{
    base::{
        custody::{Custody, expect_handle},
        error::{Error, ErrorKind, Result},
        sync::{CheckedMutex, lock, try_lock},
        this_thread, trace,
    },
    cleanup::{self, Job, attachable::Attachable},
    context::{Backlog, Context, Size, ownership::Ownership},
    ownership::handle::{Closed, Handle, Raw, Resource},
};

/// A graph definition. The driver's graphs are not thread safe, so it is reached under a lock,
/// through [`edit`](Self::edit).
#[derive(Clone, Debug)]
pub struct Graph(Handle<Inner>);

/// What a graph is taken to hold on the host for each node, and for itself.
const NODE_BYTES: usize = 2 << 10;
const OVERHEAD_BYTES: usize = 16 << 10;

/// What an executable holds during a launch call.
type LaunchLock = Mutex<dyn Send>;

/// Those of a graph's executables.
type Execs = Mutex<Vec<Weak<LaunchLock>>>;

struct Inner {
    /// Null for that of a capture that has not succeeded, and for one that was disowned.
    raw: CheckedMutex<Raw<CUgraph_st>>,
    /// As far as the layer above has said.
    nodes: AtomicUsize,
    /// A launch can look at its executable's graph, as it does under compute-sanitizer. So the
    /// graph is destroyed only between launch calls.
    execs: Execs,
    context: Context,
}

impl Inner {
    fn execs(&self) -> Vec<Arc<LaunchLock>> {
        lock(&self.execs).iter().filter_map(Weak::upgrade).collect()
    }

    /// Each of its executables must be locked.
    fn destroy_between_launches(self) -> Result<()> {
        let raw = self.raw.into_inner().0;
        if raw.is_null() {
            return Ok(());
        }
        // SAFETY: this is the graph's last owner, and its executables do not need it.
        self.context.destroy_child(|driver| unsafe {
            self.context.changing_lineage(|| driver.cuGraphDestroy(raw))
        })
    }
}

impl Resource for Inner {
    const NAME: &'static str = "graph";

    fn destroy(self) -> Result<()> {
        let execs = self.execs();
        let _locked = Vec::from_iter(execs.iter().map(|exec| lock(exec)));
        self.destroy_between_launches()
    }

    fn backlog(&self) -> impl Send + use<> {
        let host = OVERHEAD_BYTES + self.nodes.load(Relaxed) * NODE_BYTES;
        Some(Backlog::of_object(&self.context, Size { device: 0, host }))
    }

    /// A launch call can wait for the device, so this does not wait for one.
    fn retire(self) {
        cleanup::retry(self, |graph| {
            let execs = graph.execs();
            let locked: Option<Vec<_>> = execs.iter().map(|exec| try_lock(exec)).collect();
            if locked.is_none() || graph.context.graph_copy_lock().is_stalled() {
                return Some(graph);
            }
            let destroyed = graph.destroy_between_launches();
            drop(locked);
            trace::released(Self::NAME, destroyed);
            None
        });
    }
}

impl Graph {
    /// An empty graph.
    pub fn new(context: &Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        context.keep_pace();
        context
            // SAFETY: `raw` is a valid place.
            .enter(|driver| Ok(unsafe { driver.cuGraphCreate(&mut raw, 0) }?))
            .map_err(|error| error.reporting("create a graph"))?;
        Ok(Self::adopt(raw, context))
    }

    /// Another library's graph. One that is borrowed is copied, and so never changed. The owner is
    /// [attached](GraphEditor::attach) to the result.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) for a borrowed one with allocations or conditional
    /// nodes, which the driver cannot copy.
    ///
    /// # Safety
    /// `raw` is a graph of `context`, and the owner keeps alive all that its nodes use. They use no
    /// guarded pinned memory and run no [`Callback`](crate::Callback). If it is borrowed, it lives
    /// as long as the owner, and meanwhile nothing else changes, copies or instantiates it. If it
    /// is adopted, nothing else uses it, and it has no executable.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUgraph,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let ownership = Ownership::begin(custody, context);
        let take = |_: &Driver| {
            expect_handle(raw)?;
            let theirs = GraphEditor::new(raw, context);
            if ownership.is_ours {
                return theirs.attach(ownership.owner).map(|_| Self::adopt(raw, context));
            }
            let copy = theirs.try_clone().map_err(|error| match error.code() {
                Some(CUresult::CUDA_ERROR_NOT_SUPPORTED) => (error
                    .classified(ErrorKind::Unsupported))
                .explained("one with allocations or conditional nodes cannot be copied")
                .advising("adopt it, or borrow its executable"),
                _ => error,
            })?;
            match copy.edit(|copy| copy.attach(ownership.owner.clone())) {
                Ok(_) => Ok(copy),
                Err(error) => {
                    // The copy is listed with the original, and so must go before the owner.
                    context.drop_later((copy, ownership.owner));
                    Err(error)
                }
            }
        };
        context.enter(take).map_err(|error| error.reporting("take a raw graph"))
    }

    /// Leaves the graph to whoever has its raw handle, such as a node that it was moved into. This
    /// handle and its clones give errors from here on.
    ///
    /// # Safety
    /// That one destroys it, and before its context. This is not called within an
    /// [`edit`](Self::edit) of the graph, where it would have no effect.
    #[doc(hidden)]
    pub unsafe fn disown(&self) {
        if !this_thread::is_forked() {
            self.fulfil(ptr::null_mut());
        }
    }

    fn adopt(raw: CUgraph, context: &Context) -> Self {
        Self(Handle::new(Inner {
            raw: CheckedMutex::new(Raw(raw)),
            nodes: AtomicUsize::new(0),
            execs: Execs::default(),
            context: context.clone(),
        }))
    }

    /// A handle for the graph that a capture is going to give.
    pub(crate) fn pending(context: &Context) -> Self {
        Self::adopt(ptr::null_mut(), context)
    }

    pub(crate) fn fulfil(&self, raw: CUgraph) {
        if let Some(mut locked) = self.0.raw.lock() {
            locked.value.0 = raw;
        }
    }

    /// Says how many nodes the graph has, for the count of what has been dropped.
    #[doc(hidden)]
    pub fn set_node_count(&self, count: usize) {
        self.0.nodes.store(count, Relaxed);
    }

    /// Runs `edit` with the context current and the graph locked. Within it, a call that edits this
    /// graph again, uses a stream or waits gives [`ErrorKind::WrongThread`].
    #[inline]
    pub fn edit<T>(&self, edit: impl FnOnce(&GraphEditor<'_>) -> Result<T>) -> Result<T> {
        self.context().enter(|_| self.edit_entered(edit))
    }

    /// The context must be current.
    #[inline]
    pub(crate) fn edit_entered<T>(
        &self,
        edit: impl FnOnce(&GraphEditor<'_>) -> Result<T>,
    ) -> Result<T> {
        let locked = self.0.raw.lock().ok_or_else(this_thread::reentered)?;
        let raw = &*locked.value;
        if raw.0.is_null() {
            return Err(Error::new(
                ErrorKind::CaptureFailed,
                "the graph's capture has not succeeded, or it was given away",
            ));
        }
        let graph = GraphEditor::new(raw.0, self.context());
        this_thread::locked(|| edit(&GraphEditor { execs: Some(&self.0.execs), ..graph }))
    }

    /// The context that the graph belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Destroys the graph now if nothing else holds it, and reports the driver's error.
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}

/// A locked graph, whose context is current.
#[derive(Debug)]
pub struct GraphEditor<'a> {
    raw: CUgraph,
    context: &'a Context,
    /// Of a graph that is not nested or being captured.
    execs: Option<&'a Execs>,
}

/// One reference from a graph to a user object, for [`GraphEditor::detach`]. Dropping this leaves
/// the reference with the graph. A clone stands for the reference that a copy of the graph has.
#[derive(Debug)]
pub struct Attachment(Raw<CUuserObject_st>);

impl Clone for Attachment {
    fn clone(&self) -> Self {
        Self(Raw(self.0.0))
    }
}

impl<'a> GraphEditor<'a> {
    #[inline]
    pub(crate) fn new(raw: CUgraph, context: &'a Context) -> Self {
        Self { raw, context, execs: None }
    }

    pub(crate) fn note_exec(&self, in_use: Weak<LaunchLock>) {
        if let Some(mut execs) = self.execs.map(lock) {
            if execs.len() == execs.capacity() {
                execs.retain(|exec| exec.strong_count() > 0);
                let left = execs.len();
                execs.reserve(left);
            }
            execs.push(in_use);
        }
    }

    /// An editor of a graph that is nested in this one, under the same lock.
    ///
    /// # Safety
    /// `nested` belongs to a node of this graph, at any depth, for as long as the result is used.
    #[inline]
    pub unsafe fn nested(&self, nested: CUgraph) -> GraphEditor<'_> {
        GraphEditor::new(nested, self.context)
    }

    /// A copy of the graph, which holds all that is attached to this one now.
    pub fn try_clone(&self) -> Result<Graph> {
        let mut raw = ptr::null_mut();
        self.context
            // SAFETY: the graph is alive and locked, and `raw` is a valid place.
            .changing_lineage(|| unsafe { self.driver().cuGraphClone(&mut raw, self.raw) })?;
        Ok(Graph::adopt(raw, self.context))
    }

    /// Keeps `payload` alive for this graph, and for each executable that is instantiated or
    /// updated from it while it is attached, and for their launches. It is dropped on the cleanup
    /// thread, also if this fails.
    #[inline]
    pub fn attach(&self, payload: impl Send + 'static) -> Result<Attachment> {
        self.take(user_object::create(self.driver(), payload)?)
    }

    /// As [`attach`](Self::attach), without an allocation.
    ///
    /// # Safety
    /// This value has never been given to this function before.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn attach_once<T: Send + Sync + 'static>(
        &self,
        payload: Arc<Attachable<T>>,
    ) -> Result<Attachment> {
        // SAFETY: it starts with its room, which the caller vouches is free.
        self.take(user_object::create_for(self.driver(), unsafe { Job::dropping(payload) })?)
    }

    /// Gives the graph the one reference of a new user object.
    #[inline]
    fn take(&self, object: CUuserObject) -> Result<Attachment> {
        let flags = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0;
        // SAFETY: the new object's one reference is ours, to move or else to release.
        unsafe {
            let retained = self.retain_raw(object, flags);
            retained.inspect_err(|_| drop(self.driver().cuUserObjectRelease(object, 1)))
        }
    }

    /// As [`attach`](Self::attach), for a payload that several graphs share.
    pub fn retain(&self, object: &UserObject) -> Result<Attachment> {
        self.context.expect_same(object.context().id(), "the user object")?;
        // SAFETY: the handle keeps the object alive, and keeps its own reference.
        unsafe { self.retain_raw(object.as_raw(), 0) }
    }

    /// # Safety
    /// The caller has a reference to `object`, and gives it up if `flags` say so.
    #[inline]
    unsafe fn retain_raw(&self, object: CUuserObject, flags: u32) -> Result<Attachment> {
        // SAFETY: the graph is alive and locked, and the caller vouches for the object.
        unsafe { self.driver().cuGraphRetainUserObject(self.raw, object, 1, flags) }?;
        Ok(Attachment(Raw(object)))
    }

    /// Gives up one of the graph's references. Executables and launches keep theirs. If this
    /// fails, the payload lives as long as the graph.
    ///
    /// # Safety
    /// The attachment is of this graph, and no node of the graph needs its payload any more.
    pub unsafe fn detach(&self, attachment: Attachment) -> Result<()> {
        // SAFETY: the graph is alive and locked, and holds this reference.
        Ok(unsafe { self.driver().cuGraphReleaseUserObject(self.raw, attachment.0.0, 1) }?)
    }

    /// The driver, for calls on [`as_raw`](Self::as_raw).
    #[inline]
    pub fn driver(&self) -> &Driver {
        self.context.driver()
    }

    /// The context that the graph belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        self.context
    }

    /// The driver's handle, valid while the graph is locked.
    ///
    /// Whoever adds or changes a node through it attaches all that the node uses. Calls on child
    /// nodes go through [`Context::changing_lineage`].
    #[inline]
    pub fn as_raw(&self) -> CUgraph {
        self.raw
    }
}
