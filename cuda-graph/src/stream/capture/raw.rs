//! Whole graphs that are shared with another library.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, Custody, Error, ErrorKind, Result, sys::CUgraph};

use super::Foreign;
use crate::{
    device::context::Context,
    graph::{Definition, Graph, Importer},
    op::{Action, OperationData},
};

impl Graph {
    /// Takes another library's graph, whose [nodes](Self::nodes) can then be read, changed and
    /// replaced like any others. A borrowed graph is copied, and so never changed. An adopted one
    /// must free what it allocates.
    ///
    /// `declare` says what the nodes use, as in [`Capture::foreign`](crate::Capture::foreign). The
    /// custody's owner is held like one that is [kept](Foreign::keep).
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) for a borrowed graph with allocations or conditional
    /// nodes, and [`Unowned`](ErrorKind::Unowned) as in a capture, also for an allocation that the
    /// graph does not free. After an error, a graph that was to be adopted stays the caller's, and
    /// may hold the owners until it is destroyed.
    ///
    /// # Safety
    /// - `raw` is a graph of `context`. If it is borrowed, it lives as long as the owner, and
    ///   meanwhile nothing else changes, copies or instantiates it. If it is adopted, nothing else
    ///   uses it, and it has no executable.
    /// - Its work is as `Capture::foreign` asks, and none of its nodes is a
    ///   [`HostCall`](crate::HostCall).
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUgraph,
        custody: Custody<impl Send + 'static>,
        declare: impl FnOnce(&mut Foreign<()>),
    ) -> Result<Self> {
        let (is_adopted, mut foreign) = (matches!(custody, Custody::Adopted(_)), Foreign::new(()));
        // SAFETY: the caller's promise. Pinned memory is declared, and so each launch guards it.
        let handle = unsafe { handles::Graph::from_raw(context.handle(), raw, custody) }?;
        let give_back = scopeguard::guard(&handle, |handle| {
            if is_adopted {
                // SAFETY: it is the caller's again.
                unsafe { handle.disown() };
            }
        });
        let mut graph = Definition::new(handle.clone());
        let imported = handle.edit(|root| foreign.declared.attach_to(root)).and_then(|()| {
            declare(&mut foreign);
            // SAFETY: the caller's promise.
            handle.edit(|root| unsafe {
                Importer::default().import(&mut graph, root, &mut foreign.declared, None)
            })?;
            graph.expect_no_escape("free it within the graph, or allocate it before the capture")
        });
        let label = foreign.declared.label.as_deref();
        imported.map_err(|error| error.reporting("take a raw graph").with_label(label))?;
        scopeguard::ScopeGuard::into_inner(give_back);
        Ok(Self::of(graph, context))
    }

    /// Lends the driver's handle, for another library to instantiate, clone or embed. It is valid
    /// while this graph exists. Whatever the other library makes of it holds all that the nodes
    /// use.
    ///
    /// The graph must not be changed through the handle, nor used by two threads at once. Make each
    /// call that creates or destroys such a copy within
    /// [`changing_lineage`](handles::Context::changing_lineage).
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if the graph has allocations or conditions, or if it
    /// uses pinned buffers or host callbacks, which only our launches can guard.
    pub fn as_raw(&self) -> Result<CUgraph> {
        let lend = |root: &handles::GraphEditor<'_>| {
            let graph = &self.definition;
            graph.expect_copyable()?;
            let mut slots = graph.topology.iter().map(|(slot, _)| slot);
            let needs_guard = |parts: &OperationData| {
                matches!(parts.action, Action::Host(_)) || !parts.uses.accesses().is_empty()
            };
            if let Some(slot) = slots.find(|&slot| needs_guard(graph.version(slot))) {
                let name = graph.name(slot);
                let cause =
                    format!("{name} uses pinned memory or the host, and nothing would guard that");
                return Err(
                    Error::new(ErrorKind::Unsupported, cause).with_label(name.label.as_deref())
                );
            }
            graph.lend();
            Ok(root.as_raw())
        };
        self.handle.edit(lend).map_err(|error| error.reporting("lend a graph"))
    }
}
