//! All that one simulator knows, under one lock.

use std::{
    collections::HashMap,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
};

use cuda_sys::{CUresult, CUstreamCaptureMode};

use crate::{
    Options,
    capture::Capture,
    graph::{Exec, Graph, Node},
    id::Id,
    kernel::Body,
    memory::Heap,
    objects::*,
    races::{Clock, Races},
    work::HostFn,
};

pub(crate) struct Shared {
    pub(crate) options: Options,
    state: Mutex<State>,
    /// The driver has one thread for host functions.
    pub(crate) host_thread: Mutex<()>,
    /// Signalled whenever a stream finishes an item.
    pub(crate) progress: Condvar,
}

/// A context. The primary ones come first, in the order of their devices.
pub(crate) struct Device {
    pub(crate) context: Id,
    pub(crate) ordinal: usize,
    pub(crate) retains: usize,
    pub(crate) fault: Option<CUresult>,
    /// How many of its streams are in the middle of work that touches memory.
    pub(crate) running: usize,
    /// The work of its blocking streams, and of its default stream, up to when each last had no backlog.
    pub(crate) blocking_work: Clock,
    pub(crate) default_work: Clock,
    /// The contexts that it has been given access to.
    pub(crate) peers: std::collections::BTreeSet<usize>,
}

impl Device {
    pub(crate) fn new(ordinal: usize, retains: usize) -> Self {
        let (context, (blocking_work, default_work, peers)) = (Id::new(), Default::default());
        Self {
            context,
            ordinal,
            retains,
            fault: None,
            running: 0,
            blocking_work,
            default_work,
            peers,
        }
    }
}

#[derive(Default)]
pub(crate) struct Thread {
    /// The devices of its context stack.
    pub(crate) contexts: Vec<usize>,
    /// `None` until it is first exchanged.
    pub(crate) capture_mode: Option<CUstreamCaptureMode>,
}

pub(crate) enum Trigger {
    Function(String),
    Countdown(ThreadId, usize),
}

pub(crate) struct Injection {
    pub(crate) trigger: Trigger,
    pub(crate) code: CUresult,
}

pub(crate) struct State {
    pub(crate) devices: Vec<Device>,
    pub(crate) threads: HashMap<ThreadId, Thread>,
    pub(crate) captures: Vec<Capture>,
    /// The graphs whose lists of copies a call is changing now.
    pub(crate) lineages: Vec<Id>,
    pub(crate) heap: Heap,
    pub(crate) pools: Table<Pool>,
    /// The size of each from `cuMemCreate`.
    pub(crate) physical: Table<usize>,
    pub(crate) streams: Table<Stream>,
    /// By context, its default stream and those of threads. They are made when they are first named.
    pub(crate) implicit_streams: HashMap<(usize, Option<ThreadId>), Id>,
    pub(crate) backlogs: HashMap<Id, Backlog>,
    pub(crate) events: Table<Event>,
    pub(crate) modules: Table<Module>,
    pub(crate) functions: Table<Function>,
    pub(crate) graphs: Table<Graph>,
    pub(crate) nodes: Table<Node>,
    pub(crate) execs: Table<Exec>,
    pub(crate) user_objects: Table<UserObject>,
    pub(crate) bodies: HashMap<String, Body>,
    pub(crate) injections: Vec<Injection>,
    pub(crate) calls: HashMap<&'static str, usize>,
    /// The functions that have returned an error.
    pub(crate) failed: std::collections::BTreeSet<&'static str>,
    pub(crate) stalls: Vec<&'static str>,
    pub(crate) violations: Vec<String>,
    pub(crate) races: Races,
}

impl Shared {
    pub(crate) fn new(options: Options) -> Self {
        let device = |ordinal: u8| Device::new(ordinal.into(), 0);
        let state = State {
            devices: (0..options.devices).map(device).collect(),
            threads: HashMap::new(),
            captures: Vec::new(),
            lineages: Vec::new(),
            heap: Heap::default(),
            pools: Table::new("pool"),
            physical: Table::new("physical memory"),
            streams: Table::new("stream"),
            implicit_streams: HashMap::new(),
            backlogs: HashMap::new(),
            events: Table::new("event"),
            modules: Table::new("module"),
            functions: Table::new("function"),
            graphs: Table::new("graph"),
            nodes: Table::new("node"),
            execs: Table::new("executable"),
            user_objects: Table::new("user object"),
            bodies: HashMap::new(),
            injections: Vec::new(),
            calls: HashMap::new(),
            failed: Default::default(),
            stalls: Vec::new(),
            violations: Vec::new(),
            races: Races::default(),
        };
        Self {
            options,
            state: Mutex::new(state),
            host_thread: Mutex::new(()),
            progress: Condvar::new(),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the state once `is_ready` holds.
    pub(crate) fn lock_when(&self, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.progress.wait_while(self.lock(), |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    pub(crate) fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread::current().id()).or_default()
    }

    pub(crate) fn is_default_stream(&self, stream: impl Into<Id>) -> bool {
        let stream = stream.into();
        let device = self.streams.device_of(stream).ok();
        device.and_then(|device| self.implicit_streams.get(&(device, None))) == Some(&stream)
    }

    pub(crate) fn has_reached(&self, mark: &Mark) -> bool {
        self.backlogs.get(&mark.stream).is_none_or(|backlog| backlog.finished >= mark.count)
    }

    /// As [`has_reached`](Self::has_reached), for an answer that the host is given.
    pub(crate) fn query(&mut self, marks: &[Mark]) -> bool {
        let has_reached = marks.iter().all(|mark| self.has_reached(mark));
        if has_reached {
            marks.iter().for_each(|mark| self.races.see(&mark.stamp));
        }
        has_reached
    }

    /// The code of an injected failure that strikes this call.
    pub(crate) fn strike(&mut self, function: &str) -> Option<CUresult> {
        let index =
            self.injections.iter_mut().position(|injection| match &mut injection.trigger {
                Trigger::Function(name) => name == function,
                Trigger::Countdown(thread, _) if *thread != thread::current().id() => false,
                Trigger::Countdown(_, left) => {
                    left.checked_sub(1).map(|less| *left = less).is_none()
                }
            })?;
        Some(self.injections.remove(index).code)
    }

    pub(crate) fn retain(&mut self, user_objects: &[Id]) -> Outcome {
        user_objects.iter().try_for_each(|&id| self.user_objects.get(id).map(|o| o.references += 1))
    }

    /// Adds to `due` the destructors that must now run, outside the lock.
    pub(crate) fn release(&mut self, user_objects: &[Id], due: &mut Vec<HostFn>) -> Outcome {
        for &id in user_objects {
            let object = self.user_objects.get(id)?;
            object.references -= 1;
            if object.references == 0 {
                let object = self.user_objects.remove(id)?;
                self.races.host.join(&object.launches);
                due.push(object.destructor);
            }
        }
        Ok(())
    }

    /// The kind and the device of each object that must die before its context.
    pub(crate) fn children(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let implicit = move |id| self.implicit_streams.values().any(|&implicit| implicit == id);
        (self.heap.census().chain(self.pools.census()).chain(self.streams.census_but(implicit)))
            .chain(self.events.census().chain(self.modules.census()).chain(self.physical.census()))
            .chain(self.graphs.census().chain(self.execs.census()))
    }

    pub(crate) fn live_objects(&self) -> Vec<&'static str> {
        let objects = self.children().chain(self.user_objects.census()).map(|(kind, _)| kind);
        let contexts = self.devices.iter().filter(|device| device.retains > 0).map(|_| "context");
        let mut kinds: Vec<_> = objects.chain(contexts).collect();
        kinds.sort_unstable();
        kinds
    }
}
