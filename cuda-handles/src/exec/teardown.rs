//! What becomes of an executable after its last handle is dropped.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt, mem,
    sync::{Mutex, atomic::Ordering::Relaxed},
    time::Instant,
};

use super::{Executable, ExecutableEditor, Inner};
use crate::{
    base::{error::Result, sync::lock, this_thread, trace, unwind::contain},
    cleanup,
    context::{Backlog, Context, Release, Size},
    graph::{Graph, GraphEditor},
    ownership::handle::{Handle, Resource},
    stream::Position,
};

/// What the driver was measured to hold for each node.
const NODE: Size = Size { device: 2560, host: 5632 };

/// And for an executable as such. One with 16 branches takes this much of the device.
const OVERHEAD: Size = Size { device: 1 << 20, host: 64 << 10 };

/// For one that is destroyed at once, which has a few branches at most.
const QUICK_OVERHEAD: Size = Size { device: 256 << 10, host: 0 };

/// What happens to an executable after its last handle is dropped.
///
/// To destroy some executables, the driver can wait for all running work, and stop every thread's
/// launches meanwhile. Those are the ones with conditional nodes, for device launch, or with
/// branches that meet again. Up to six such branches are harmless if the graph has one start and
/// only kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Teardown {
    /// It is destroyed at once. Choose this unless the executable is of one of those kinds.
    AtOnce,
    /// It becomes a [leftover](crate::flush#leftovers), and stays with all that it holds until the
    /// context is idle, trimmed or over its budget.
    WhenIdle,
}

/// All of a graph that a whole update cannot change.
#[doc(hidden)]
pub type Shape = Box<[u64]>;

/// What lets a dropped executable serve another graph of its shape.
#[doc(hidden)]
#[derive(Debug)]
pub struct Spare {
    /// That shape.
    pub shape: Shape,
    /// What its next user needs, and what must live as long as it does.
    pub luggage: Box<dyn Any + Send + Sync>,
}

/// What the layer above knows of an executable that it drops.
#[doc(hidden)]
#[derive(Default)]
pub struct Remains {
    /// How many nodes it has.
    pub nodes: usize,
    /// The memory that its owners keep alive.
    pub held_bytes: usize,
    /// If it must wait to be destroyed, the cleanup thread first updates it from the graph that
    /// this makes, so that it holds only what that graph does.
    pub blank: Option<Box<dyn FnOnce() -> Result<Graph> + Send + Sync>>,
    /// If that works, it can be [recycled](Executable::recycle).
    pub spare: Option<Spare>,
    /// What its nodes name and no user object holds. It goes once the executable is destroyed or
    /// put off.
    pub named: Option<Box<dyn Any + Send + Sync>>,
}

impl fmt::Debug for Remains {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Remains({} nodes)", self.nodes)
    }
}

impl Inner {
    fn estimate(&self) -> Size {
        let nodes = lock(&self.remains).nodes;
        let overhead = if self.teardown == Teardown::AtOnce { QUICK_OVERHEAD } else { OVERHEAD };
        overhead.plus(Size { device: nodes * NODE.device, host: nodes * NODE.host })
    }

    fn destroy_raw(&self) -> Result<()> {
        self.context.destroy_child(|driver| {
            // SAFETY: this is the last owner, and the driver lets launches in flight finish.
            let destroy = || unsafe { driver.cuGraphExecDestroy(self.raw.0) };
            match self.teardown {
                Teardown::AtOnce => self.context.graph_copy_lock().changing(destroy),
                Teardown::WhenIdle => self.context.graph_copy_lock().stalling(destroy),
            }
        })
    }

    fn tear_down(mut self) {
        self.default_launcher.take();
        if self.teardown == Teardown::AtOnce || !self.ownership.is_ours {
            return trace::released(Self::NAME, self.destroy());
        }
        let estimate = self.estimate();
        let Remains { held_bytes, blank, spare, named: _named, .. } =
            mem::take(&mut *lock(&self.remains));
        let mut is_blank = false;
        if let Some(blank) = blank {
            let update = |graph: &GraphEditor<'_>| {
                self.context.expect_same(graph.context().id(), "the blank")?;
                Ok(ExecutableEditor { raw: self.raw.0, graph }.update()?)
            };
            contain(|| {
                let blanked = blank().and_then(|blank| blank.edit(update));
                is_blank = blanked.is_ok();
                trace::released("an executable's owners", blanked);
            });
        }
        let held = Size { device: if is_blank { 0 } else { held_bytes }, host: 0 };
        let can_serve = is_blank && !self.is_lent.load(Relaxed);
        let last_launch = lock(&self.in_use).last.clone();
        let context = self.context.clone();
        context.put_off(Dropped { exec: self, spare, can_serve, last_launch }, estimate, held);
    }
}

impl Resource for Inner {
    const NAME: &'static str = "executable";

    fn destroy(self) -> Result<()> {
        if !self.ownership.is_ours {
            return Ok(());
        }
        let stalls = self.teardown == Teardown::WhenIdle && !self.context.streams().are_idle();
        let (start, destroyed) = (Instant::now(), self.destroy_raw());
        if stalls {
            trace::stalled("closed", 1, self.estimate().most(), start.elapsed());
        }
        destroyed
    }

    fn backlog(&self) -> impl Send + use<> {
        (!this_thread::is_forked()).then(|| Backlog::of_object(&self.context, self.estimate()))
    }

    fn retire(self) {
        cleanup::retry(self, |exec| {
            if exec.context.graph_copy_lock().is_stalled() {
                return Some(exec);
            }
            exec.tear_down();
            None
        });
    }
}

/// An executable that waits to be destroyed or recycled.
struct Dropped {
    exec: Inner,
    spare: Option<Spare>,
    can_serve: bool,
    last_launch: Option<Position>,
}

impl Release for Dropped {
    fn name(&self) -> &'static str {
        Inner::NAME
    }

    fn release(&mut self, _: &Context) -> Result<()> {
        self.exec.destroy_raw()
    }
}

impl Executable {
    /// About how much the driver holds, on the host and the device together, for one with this many
    /// nodes.
    #[doc(hidden)]
    pub fn estimate(nodes: usize) -> usize {
        QUICK_OVERHEAD.device + nodes * (NODE.device + NODE.host)
    }

    /// A dropped executable of this shape, with its luggage. It has no launch in flight, which its
    /// next would have to follow.
    ///
    /// # Safety
    /// Its nodes name memory that nothing holds, so it is updated as a whole before it is launched.
    #[doc(hidden)]
    pub unsafe fn recycle(context: &Context, shape: &Shape) -> Option<(Self, Spare)> {
        this_thread::may_call_driver().ok()?;
        let take = || {
            context.take_leftover(|dropped: &Dropped| {
                dropped.can_serve
                    && dropped.spare.as_ref().is_some_and(|spare| spare.shape == *shape)
                    && dropped.last_launch.as_ref().is_none_or(Position::is_over)
            })
        };
        let Dropped { exec, spare, .. } = *take().or_else(|| {
            context.keep_pace_with_executables();
            take()
        })?;
        lock(&exec.in_use).inherited.clear();
        Some((Self(Handle::new(Inner { remains: Mutex::default(), ..exec })), spare?))
    }
}
