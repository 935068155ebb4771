//! Graphs with no user objects, for an executable that only the library launches.
//!
//! A user object doubles the time of a launch call, limits a stream to 28 launches, and makes the
//! driver leak for each executable. So the executable of a bare graph has each launch's stream hold
//! its owners. Without a user object nothing hands the last reference to the cleanup thread, so a
//! bare graph does that itself.
#![allow(unsafe_code)]

use cuda_handles::Result;

use super::Graph;
use crate::device::context::Context;

impl Graph {
    /// An empty graph that must not be lent. Whatever embeds it must be bare too, or hold its
    /// versions.
    pub(crate) fn bare(context: &Context) -> Result<Self> {
        let mut graph = Self::new(context)?;
        graph.definition.is_bare = true;
        Ok(graph)
    }

    /// Makes it bare, unless it has user objects that only the driver knows.
    pub(crate) fn stripped(mut self) -> Result<Self> {
        if self.definition.has_foreign_objects {
            return Ok(self);
        }
        self.definition.is_bare = true;
        self.edit(|graph, root| {
            graph.topology.clone().iter().try_for_each(|(slot, entry)| {
                let attachment =
                    graph.contents[slot.index()].as_mut().and_then(|it| it.attachment.take());
                // SAFETY: the attachment is of the node's graph. The definition holds the version
                // from here on.
                attachment
                    .map_or(Ok(()), |it| unsafe { graph.editor(root, entry.parent).detach(it) })
            })
        })?;
        Ok(self)
    }
}
