//! A source and a destination that fit each other.

use cuda_handles::{AccessMode, Error, ErrorKind, HostAccess, Result};

use super::{End, IntoView, Mapped, Source, Store};
use crate::{
    base::error::{invalid, overlapping},
    device::context::Context,
    memory::buffer::{Storage, check_lengths},
    strided::{
        element::{Conversion, ElementType, F8Overflow},
        plan::{DESTINATION, MODES, SOURCE, Side, Site, Walk},
    },
};

/// Its ends have lost their lifetimes, so it must not outlast the operands that it was made of.
pub(crate) struct Pair {
    /// The destination does not overlap itself, and both are of one context, if of any, or are [peers](Self::peers).
    pub(crate) ends: [End; 2],
    pub(crate) overflow: Option<F8Overflow>,
    pub(crate) walk: Walk,
}

fn conversion([from, to]: &[End; 2], overflow: Option<F8Overflow>) -> Result<Option<Conversion>> {
    if from.item == to.item {
        // Other memory's `bool`s can be any bytes.
        let (from, overflow) = (ElementType::U8, F8Overflow::default());
        let normal = Conversion { from, to: ElementType::Bool, overflow };
        return Ok(matches!(to.store, Store::Host { is_bool: true, .. }).then_some(normal));
    }
    let Some(overflow) = overflow else {
        let cause = format!("the source is {} and the destination {}", from.item, to.item);
        return Err(invalid(cause).advising("wrap the source in `convert`"));
    };
    Ok(Some(Conversion { from: from.item.number()?, to: to.item.number()?, overflow }))
}

impl Pair {
    #[inline]
    pub(crate) fn of(source: impl Source, destination: impl IntoView) -> Result<Self> {
        let source = source.into_reading()?;
        Self::new([source.view.end, destination.into_view()?.end], source.overflow)
    }

    pub(crate) fn new(ends: [End; 2], overflow: Option<F8Overflow>) -> Result<Self> {
        let [from, to] = &ends;
        match (&from.layout.shape[..], &to.layout.shape[..]) {
            (&[from], &[to]) => check_lengths(from, to)?,
            (from, to) if from != to => {
                return Err(invalid(format!(
                    "the source has shape {from:?} and the destination {to:?}"
                )));
            }
            _ => {}
        }
        if let Some((from, to)) = from.store.mapped().zip(to.store.mapped()) {
            let [ours, theirs] = [from, to].map(|side| side.context.handle());
            let is_on_device = |side: &Mapped| side.memory.pinned().is_none();
            if !(is_on_device(from) && is_on_device(to) && ours.driver() == theirs.driver()) {
                ours.expect_same(theirs.id(), "the destination")?;
            }
        }
        if to.layout.strides[..] != [1] {
            to.layout.expect_distinct().map_err(|e| invalid(format!("the destination {e}")))?;
        }
        let bases = [from.store.base(), to.store.base()];
        let walk = Walk::between(bases, [&from.layout, &to.layout], conversion(&ends, overflow)?);
        Ok(Self { ends, overflow, walk })
    }

    /// The sides that the device can reach.
    #[inline]
    pub(crate) fn buffers(&self) -> impl Iterator<Item = &Mapped> {
        self.ends.iter().filter_map(|end| end.store.mapped())
    }

    #[inline]
    pub(crate) fn context(&self) -> Option<&Context> {
        self.buffers().next().map(|mapped| &mapped.context)
    }

    /// Both sides, if they are the device memory of two contexts.
    #[inline]
    pub(crate) fn peers(&self) -> Option<[&Mapped; 2]> {
        let (from, to) =
            (self.ends[SOURCE].store.mapped()?, self.ends[DESTINATION].store.mapped()?);
        (from.context.handle() != to.context.handle()).then_some([from, to])
    }

    /// For all but a copy that runs now, by itself.
    pub(crate) fn expect_one_context(&self) -> Result<()> {
        if self.peers().is_none() {
            return Ok(());
        }
        let cause = "the source and the destination belong to different contexts";
        Err(Error::new(ErrorKind::WrongContext, cause)
            .advising("copy between two with `copy`, outside a capture"))
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.ends[SOURCE].layout.len() == 0
    }

    #[inline]
    pub(crate) fn sites(&self) -> [Site; 2] {
        self.ends.each_ref().map(|end| end.store.site())
    }

    pub(crate) fn overlaps(&self) -> Result<bool> {
        self.ends[SOURCE].overlaps(&self.ends[DESTINATION])
    }

    pub(crate) fn is_download(&self) -> bool {
        matches!(self.sites(), [Site::Device, to] if to != Site::Device)
    }

    /// Adds the device memory for which the copy follows work on any stream. With a stream of its own, that is
    /// only what it brings to the host.
    pub(crate) fn declare(&self, access: &mut HostAccess, has_stream: bool) {
        if has_stream && !self.is_download() {
            return;
        }
        self.declare_side(SOURCE, access);
        self.declare_side(DESTINATION, access);
    }

    /// Adds one side, if it is device memory.
    pub(crate) fn declare_side(&self, side: Side, access: &mut HostAccess) {
        let memory = self.ends[side].store.mapped().and_then(|mapped| mapped.memory.device());
        memory.inspect(|memory| memory.declare(access, self.walk.span(side, MODES[side])));
    }

    /// For a copy in several steps, each of which would be refused only for its own bytes.
    pub(crate) fn expect_unguarded(&self) -> Result<()> {
        self.ends[SOURCE].expect_unguarded(AccessMode::Read)?;
        self.ends[DESTINATION].expect_unguarded(AccessMode::Write)
    }

    /// For a copy that has no temporary.
    pub(crate) fn expect_apart(&self) -> Result<()> {
        if self.overlaps()? { Err(overlapping()) } else { Ok(()) }
    }
}
