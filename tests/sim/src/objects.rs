//! The driver's objects, and the tables that find them by handle.

use std::{
    collections::{HashMap, VecDeque},
    ffi::CString,
    ops::Range,
    sync::{Arc, OnceLock},
    time::Instant,
};

use cuda_sys::CUresult;

use crate::{
    id::Id,
    image::{Bounds, Kernels},
    memory::{Allocation, Liveness},
    ptx::Program,
    races::{Clock, Dependencies, Stamp},
    work::{HostFn, Step, Work},
};

pub(crate) enum Failure {
    /// What the driver refuses with this code.
    Code(CUresult),
    /// What is undefined in the driver, or what is not simulated.
    Misuse(String),
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) const INVALID_VALUE: Failure = Failure::Code(CUresult::CUDA_ERROR_INVALID_VALUE);

pub(crate) struct Table<T> {
    kind: &'static str,
    /// With the device whose context each was made in.
    objects: HashMap<Id, (usize, T)>,
}

impl<T> Table<T> {
    pub(crate) fn new(kind: &'static str) -> Self {
        Self { kind, objects: HashMap::new() }
    }

    pub(crate) fn insert(&mut self, device: usize, object: T) -> Id {
        let id = Id::new();
        self.objects.insert(id, (device, object));
        id
    }

    fn unknown(kind: &str) -> Failure {
        Failure::Misuse(format!("the {kind} was destroyed or never existed"))
    }

    pub(crate) fn get(&mut self, id: impl Into<Id>) -> Outcome<&mut T> {
        let object = self.objects.get_mut(&id.into());
        object.map(|(_, object)| object).ok_or_else(|| Self::unknown(self.kind))
    }

    pub(crate) fn device_of(&self, id: impl Into<Id>) -> Outcome<usize> {
        self.objects
            .get(&id.into())
            .map(|&(device, _)| device)
            .ok_or_else(|| Self::unknown(self.kind))
    }

    pub(crate) fn remove(&mut self, id: impl Into<Id>) -> Outcome<T> {
        self.objects
            .remove(&id.into())
            .map(|(_, object)| object)
            .ok_or_else(|| Self::unknown(self.kind))
    }

    /// The kind and the device of each object.
    pub(crate) fn census(&self) -> impl Iterator<Item = (&'static str, usize)> {
        self.census_but(|_| false)
    }

    pub(crate) fn census_but(
        &self,
        is_left_out: impl Fn(Id) -> bool,
    ) -> impl Iterator<Item = (&'static str, usize)> {
        let objects = self.objects.iter().filter(move |&(&id, _)| !is_left_out(id));
        objects.map(|(_, &(device, _))| (self.kind, device))
    }
}

/// The point in a stream after its first `count` items.
#[derive(Clone)]
pub(crate) struct Mark {
    pub(crate) stream: Id,
    pub(crate) count: u64,
    pub(crate) stamp: Stamp,
}

/// One submission to a stream.
#[derive(Default)]
pub(crate) struct Item {
    pub(crate) after: Vec<Mark>,
    /// The finished work that it was known to follow when it was queued.
    pub(crate) queued_after: Clock,
    pub(crate) stamp: Stamp,
    pub(crate) steps: Vec<Step>,
    /// Of the graph launch that the steps belong to.
    pub(crate) dependencies: Option<Arc<Dependencies>>,
    pub(crate) frees: Option<Arc<Allocation>>,
    /// References that end with this item.
    pub(crate) user_objects: Vec<Id>,
    pub(crate) finished_at: Option<Arc<OnceLock<Instant>>>,
}

impl From<Work> for Item {
    fn from(work: Work) -> Self {
        Self { steps: vec![work.into()], ..Self::default() }
    }
}

/// The unfinished work of a stream, which may have been destroyed. It has a thread.
pub(crate) struct Backlog {
    pub(crate) device: usize,
    pub(crate) is_blocking: bool,
    pub(crate) items: VecDeque<Item>,
    pub(crate) end: Mark,
    pub(crate) finished: u64,
    /// The count up to its last item that runs or waits for anything. A device passes an event or a free at once.
    pub(crate) work_end: u64,
}

/// It keeps the most that its device has had allocated, until it is trimmed.
#[derive(Default)]
pub(crate) struct Pool {
    pub(crate) reserved: usize,
    /// The other devices that can reach it.
    pub(crate) open_to: std::collections::BTreeSet<usize>,
}

pub(crate) struct Stream {
    pub(crate) is_blocking: bool,
    pub(crate) priority: i32,
    pub(crate) submitted: u64,
    /// Of the last item.
    pub(crate) stamp: Stamp,
    /// The latest launches of graphs that have user objects.
    pub(crate) owning_launches: VecDeque<Mark>,
    /// The latest launches of kernels.
    pub(crate) kernels: VecDeque<Mark>,
    /// How many threads are in `cuStreamSynchronize`.
    pub(crate) waiters: usize,
}

impl Stream {
    pub(crate) fn new(is_blocking: bool) -> Self {
        let (stamp, owning_launches, kernels) = Default::default();
        Self { is_blocking, priority: 0, submitted: 0, stamp, owning_launches, kernels, waiters: 0 }
    }

    pub(crate) fn end(&self, id: Id) -> Mark {
        Mark { stream: id, count: self.submitted, stamp: self.stamp.clone() }
    }
}

pub(crate) struct Event {
    pub(crate) is_timed: bool,
    pub(crate) record: Option<(Mark, Arc<OnceLock<Instant>>)>,
    /// If it was last recorded in a capture: that one's graph, and the nodes that it stands for.
    pub(crate) captured: Option<(Id, Vec<Id>)>,
}

pub(crate) struct Module {
    pub(crate) kernels: Kernels,
    pub(crate) functions: Vec<Id>,
    pub(crate) life: Arc<Liveness>,
}

pub(crate) struct Function {
    pub(crate) name: CString,
    pub(crate) params: Arc<[Range<usize>]>,
    pub(crate) bounds: Bounds,
    pub(crate) program: Option<Arc<Program>>,
    pub(crate) max_shared_bytes: u32,
    /// Two preferences, which change nothing here.
    pub(crate) carve_out: i32,
    pub(crate) cluster_policy: i32,
    pub(crate) module: Arc<Liveness>,
    pub(crate) module_id: Id,
}

pub(crate) struct UserObject {
    pub(crate) references: usize,
    pub(crate) destructor: HostFn,
    /// The finished launches that held it, which its destructor tells the host of.
    pub(crate) launches: Clock,
}
