//! A graph with allocations or conditions has one executable at a time, and no copies.

use cuda_handles::{Error, ErrorKind, GraphEditor, Launches, Result};

use super::definition::{Definition, Turn};
use crate::base::sync::lock;

impl Definition {
    pub(crate) fn is_exclusive(&self) -> bool {
        !self.allocations.is_empty() || !self.conditions.is_empty()
    }

    pub(super) fn expect_shareable(&self, consequence: &str) -> Result<()> {
        self.allocations.expect_none(consequence)?;
        self.expect_no_conditions(consequence)
    }

    pub(super) fn expect_no_conditions(&self, consequence: &str) -> Result<()> {
        if self.conditions.is_empty() {
            return Ok(());
        }
        let cause = format!("the graph has conditions, so {consequence}");
        Err(Error::new(ErrorKind::Unsupported, cause))
    }

    /// Returns the launches that the next executable must follow.
    pub(crate) fn prepare_instance(&self, root: &GraphEditor<'_>) -> Result<Launches> {
        let earlier = lock(&self.turn).as_ref().map(|turn| turn.get().cloned());
        if let Some(None) = earlier {
            self.expect_shareable("it has one executable at a time")
                .map_err(|error| error.advising("drop that one, and then instantiate the graph"))?;
        }
        self.seal(root)?;
        Ok(earlier.flatten().unwrap_or_default())
    }

    /// For an executable that has just been made. The graph is still locked.
    pub(crate) fn begin_turn(&self) -> Option<Turn> {
        self.is_exclusive().then(|| lock(&self.turn).insert(Turn::default()).clone())
    }
}
