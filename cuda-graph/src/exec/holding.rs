//! How the launches of an executable without user objects hold what they use.

use std::{
    mem,
    sync::{Arc, OnceLock},
};

use cuda_handles::{Context, HostEffects, Owner, Reach, Remains, Result, recoverably};

use super::Executable;
use crate::{graph::Definition, stream::Stream};

pub(super) struct Holding {
    /// The nodes' versions and the accumulator, from the first launch that needs them.
    owners: OnceLock<Owner>,
    has_user_objects: bool,
}

impl Holding {
    pub(super) fn new(graph: &Definition) -> Self {
        Self { owners: OnceLock::new(), has_user_objects: graph.has_foreign_objects }
    }

    /// For an update from `graph`. Launches in flight keep the owners that they have.
    pub(super) fn renew(&mut self, context: &Context, graph: &Definition) {
        self.has_user_objects |= graph.has_foreign_objects;
        self.gather_anew(context);
    }

    pub(super) fn gather_anew(&mut self, context: &Context) {
        self.owners.take().into_iter().for_each(|old| context.drop_later(old));
    }
}

impl Executable {
    #[cold]
    fn gather_owners(&self) -> Owner {
        let versions =
            Vec::from_iter(self.nodes.table.states().map(|(_, state)| state.base.clone()));
        Owner::new(Arc::new((versions, self.accumulator.owner())))
    }

    /// As [`remains`](Self::remains), with all that the nodes name. The driver may look at that
    /// once more, and its last reference belongs on the cleanup thread.
    pub(super) fn remains_of_bare(&mut self, holding: Holding) -> Remains {
        let (owners, remains) = (self.gather_owners(), self.remains());
        // Only the user objects of another library's blocks stay for as long as the executable
        // does.
        let held_bytes = if holding.has_user_objects { remains.held_bytes } else { 0 };
        let named = (owners, holding, mem::take(&mut self.nodes), self.accumulator.take_owner());
        Remains { held_bytes, named: Some(Box::new(named)), ..remains }
    }

    /// The only way to launch the executable of a [bare](crate::Graph::bare) graph. `reach` is that
    /// of what the nodes do now, and `check` is an effect beyond theirs.
    #[inline]
    #[allow(unsafe_code)]
    pub(crate) fn launch_bare(
        &self,
        stream: &Stream,
        reach: Reach<'_>,
        check: Option<HostEffects>,
    ) -> Result<()> {
        let holding = self.holding.as_ref().expect("its graph is bare");
        let owners =
            (Some(holding.owners.get_or_init(|| self.gather_owners())), holding.has_user_objects);
        let effects = self.nodes.effects.all();
        let extended = check.map(|check| [effects, &[check]].concat());
        let effects = extended.as_deref().unwrap_or(effects);
        // SAFETY: each change of a node keeps the effects in step. The owners have the versions
        // since the last update from a graph, and the accumulator has what node updates have
        // brought.
        let launch = || unsafe {
            self.handle.launch_holding(stream.handle(), (effects, reach), owners, true)
        };
        recoverably(|| {
            let launched = if self.allocates { self.allocating(&launch) } else { launch() };
            launched.map(drop).map_err(|error| error.reporting("launch an executable"))
        })
    }
}
