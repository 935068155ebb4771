//! Adding, replacing and removing a node: attach, call the driver, commit, and release the old.
//!
//! A version is let go here before it is detached, so that the cleanup thread has the last
//! reference to its owners.
#![allow(unsafe_code)]

use cuda_handles::{self as handles, Attachment, Error, ErrorKind, GraphEditor, Result};

use super::{
    calls::{self, Dependencies},
    definition::{Content, Definition, NodePosition},
    topology::{RawNode, Topology, starts_early},
};
use crate::{
    base::{
        error::invalid,
        id::{Serial, Slot},
    },
    op::{Action, OperationBox, Version},
};

/// The edges of a node with more than this are not read back after a removal, or else taking a fan
/// apart would be quadratic.
const MAX_REREAD: usize = 64;

/// Each version is made for one call of `add` or `replace`, or one import, which attaches it.
#[inline]
pub(super) fn attach(graph: &GraphEditor<'_>, version: &Version) -> Result<Option<Attachment>> {
    // SAFETY: so this is the only time.
    (!version.uses.holds.is_empty())
        .then(|| unsafe { graph.attach_once(version.clone()) })
        .transpose()
}

/// # Safety
/// No node of the graph has this content.
unsafe fn release(graph: &GraphEditor<'_>, Content { version, attachment }: Content) {
    drop(version);
    // SAFETY: the caller's promise. If this fails, the owners stay as long as the graph.
    drop(attachment.map(|attachment| unsafe { graph.detach(attachment) }));
}

/// Attributes are set on a node that is there already, which a graph with allocations could not
/// take back. So they are tried in another first.
#[cold]
fn rehearse(root: &GraphEditor<'_>, action: &Action) -> Result<()> {
    // SAFETY: the node is the trial's, which is never launched.
    handles::Graph::new(root.context())?.edit(|trial| unsafe {
        let raw = calls::add(trial, &Dependencies::default(), action)?;
        calls::set_attributes(trial, raw, Action::NO_ATTRIBUTES, action.attributes())
    })
}

impl Definition {
    #[cold]
    pub(super) fn note_damage(&mut self, cause: &Error) {
        let message = format!("a failed change could not be undone ({cause}); build a new graph");
        self.damage.get_or_insert(Error::new(ErrorKind::Driver, message));
    }

    /// Takes back a node that the driver has and this has not. Returns whether that worked.
    #[cold]
    pub(super) unsafe fn undo_add(
        &mut self,
        graph: &GraphEditor<'_>,
        raw: RawNode,
        cause: &Error,
    ) -> bool {
        // SAFETY: the caller vouches that the node is of this graph.
        let is_undone = !self.is_being_captured && unsafe { calls::destroy(graph, raw) }.is_ok();
        if is_undone {
            Topology::edit(&mut self.topology).has_gaps = true;
        } else {
            self.note_damage(cause);
        }
        is_undone
    }

    /// If this fails it gives the version back, to be dropped once the graph is unlocked.
    #[inline]
    pub(crate) fn add(
        &mut self,
        root: &GraphEditor<'_>,
        place: NodePosition,
        version: Version,
    ) -> Result<Slot, (Error, Version)> {
        match self.create(root, &place, &version) {
            Ok((raw, attachment)) => {
                let is_plain = version.uses.is_plain();
                let slot = self.commit(raw, place, Content { version, attachment });
                if !is_plain {
                    let version = self.version(slot).clone();
                    self.note_user(slot, &version.uses);
                }
                Ok(slot)
            }
            Err(error) => Err((error, version)),
        }
    }

    /// Gives the driver's graph a node, or leaves it as it was.
    #[inline(always)]
    fn create(
        &mut self,
        root: &GraphEditor<'_>,
        place: &NodePosition,
        version: &Version,
    ) -> Result<(RawNode, Option<Attachment>)> {
        version.check(root.context())?;
        if !version.uses.is_plain() {
            self.check_allocations(&version.uses, place.parent, &place.after, None)?;
            self.conditions.check(self.shared.id, &version.uses)?;
        }
        if starts_early(&place.after) {
            version.action.expect_able_to_wait()?;
        }
        if place.parent.is_some() {
            self.check_in_body(place.parent, &version.action)?;
        }
        let (action, has_attributes) =
            (&version.action, version.action.attributes() != Action::NO_ATTRIBUTES);
        if has_attributes && !self.allocations.is_empty() {
            rehearse(root, action)?;
        }
        let graph = &self.editor(root, place.parent);
        let attachment = if self.is_bare { None } else { attach(graph, version)? };
        // SAFETY: the dependencies are of that graph, and the version is attached to it. It is
        // detached only if no node has it.
        unsafe {
            let error =
                match calls::add(graph, &Dependencies::of(&self.topology, &place.after), action) {
                    Ok(raw) if !has_attributes => return Ok((raw, attachment)),
                    Ok(raw) => match calls::set_attributes(
                        graph,
                        raw,
                        Action::NO_ATTRIBUTES,
                        action.attributes(),
                    ) {
                        Ok(()) => return Ok((raw, attachment)),
                        Err(error) if self.undo_add(graph, raw, &error) => error,
                        Err(error) => return Err(error),
                    },
                    Err(error) => error,
                };
            release(graph, Content { version: version.clone(), attachment });
            Err(error)
        }
    }

    /// Makes the next version of a node from an operation.
    pub(super) fn successor(&self, slot: Slot, mut new: OperationBox) -> Result<Version> {
        let (old, entry) = (self.version(slot), &self.topology[slot]);
        let context = self.shared.handle.context();
        new.check(context)?;
        new.action.succeed(&old.action, context)?;
        new.action.expect_type_of(&old.action)?;
        self.check_allocations(&new.uses, entry.parent, &entry.after, Some(slot))?;
        self.conditions.check(self.shared.id, &new.uses)?;
        self.check_in_body(entry.parent, &new.action)?;
        if starts_early(&entry.after) {
            new.action.expect_still_able_to_wait()?;
        }
        new.label = old.label.clone();
        Ok(new.into_version())
    }

    /// `version` is from [`successor`](Self::successor). The caller keeps it until the graph is
    /// unlocked.
    pub(super) fn replace(
        &mut self,
        root: &GraphEditor<'_>,
        slot: Slot,
        version: &Version,
    ) -> Result<()> {
        let (entry, old) = (&self.topology[slot], &self.version(slot).action);
        let (graph, raw, new) = (&self.editor(root, entry.parent), entry.raw, &version.action);
        let attachment = if self.is_bare { None } else { attach(graph, version)? };
        let content = Content { version: version.clone(), attachment };
        let (none, keeps_attributes) =
            (Action::NO_ATTRIBUTES, old.attributes() == new.attributes());
        // The driver checks parameters against attributes, and attributes against parameters.
        // SAFETY: the node is of that graph, to which both versions are attached.
        let change = |from: &Action, to: &Action| unsafe {
            if keeps_attributes {
                return calls::set_params(graph, raw, to);
            }
            calls::set_attributes(graph, raw, from.attributes(), none)?;
            calls::set_params(graph, raw, to)?;
            calls::set_attributes(graph, raw, none, to.attributes())
        };
        if let Err(error) = change(old, new) {
            if keeps_attributes || change(new, old).is_ok() {
                // SAFETY: the node has its old parameters.
                unsafe { release(graph, content) };
            } else {
                self.note_damage(&error);
            }
            return Err(error);
        }
        self.note_user(slot, &version.uses);
        self.lend_if_shared(version);
        match self.contents[slot.index()].replace(content) {
            Some(old) if self.is_bare => graph.context().drop_later(old),
            // SAFETY: the node has its new parameters.
            Some(old) => unsafe { release(graph, old) },
            None => {}
        }
        Ok(())
    }

    /// Forgets nodes that the driver has destroyed with their graph, and returns what they had. The
    /// driver has let go already, so that must be dropped on the cleanup thread.
    pub(super) fn forget(&mut self, nodes: Vec<(Slot, Serial)>) -> Vec<Content> {
        let take = |(slot, serial): (Slot, Serial)| {
            self.shared.note_removed(slot, serial);
            self.foreign_sizes.remove(&Some(slot));
            self.contents[slot.index()].take()
        };
        nodes.into_iter().filter_map(take).collect()
    }

    pub(super) fn remove(&mut self, root: &GraphEditor<'_>, slot: Slot) -> Result<()> {
        self.allocations.expect_none("nothing can be removed from it")?;
        let entry = self.topology[slot].clone();
        if entry.is_body() {
            return Err(invalid("it is a body, which goes only with its conditional node"));
        }
        let graph = &self.editor(root, entry.parent);
        // SAFETY: the node is of that graph.
        unsafe { calls::destroy(graph, entry.raw) }?;
        let removed = Topology::edit(&mut self.topology).remove(slot);
        let mut contents = self.forget(removed);
        // SAFETY: the last is that of the node itself, which is gone.
        contents.pop().into_iter().for_each(|content| unsafe { release(graph, content) });
        if !contents.is_empty() {
            root.context().drop_later(contents);
        }
        entry.before.iter().for_each(|dependent| self.reread_order(graph, dependent.to));
        Ok(())
    }

    /// A whole update pairs by the order of edges, and what a removal does to that is not
    /// documented. If this fails, the order stays what the driver is known to make it.
    pub(super) fn reread_order(&mut self, graph: &GraphEditor<'_>, slot: Slot) {
        let entry = &self.topology[slot];
        if (2..=MAX_REREAD).contains(&entry.after.len())
            // SAFETY: the caller gives the editor of the node's graph.
            && let Ok(dependencies) = unsafe { calls::dependencies(graph, entry.raw) }
        {
            let order: Vec<_> = dependencies.into_iter().map(|(raw, _)| raw).collect();
            Topology::edit(&mut self.topology).sort_links(slot, &order);
        }
    }
}
