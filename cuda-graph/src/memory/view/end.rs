//! A view without its types: one end of a copy.

use std::{fmt, sync::Arc};

use cuda_handles::{AccessMode, Footprint, PinnedMemory, Reservation, Result};

use crate::{
    device::context::Context,
    memory::buffer::{AnyMemory, Storage},
    strided::{element::Item, host::SourceFile, layout::Layout, plan::Site},
};

/// Memory that the device can reach.
#[derive(Clone)]
pub(crate) struct Mapped {
    pub(crate) memory: AnyMemory,
    pub(crate) context: Context,
}

/// Its addresses have exposed provenance, and are valid for as long as the view's type says.
#[derive(Clone)]
pub(crate) enum Store {
    Mapped(Mapped),
    Host {
        start: u64,
        /// If so, it is Rust's `bool`s, which must be given only 0 and 1.
        is_bool: bool,
        /// The address of the `Vec` that has it, if that is handed over.
        vec: Option<usize>,
    },
    #[cfg_attr(not(feature = "safetensors"), expect(dead_code))]
    File(Arc<SourceFile>),
}

/// The layout lies within the store, and its elements have the item's size.
#[derive(Clone)]
pub(crate) struct End {
    pub(crate) store: Store,
    pub(crate) layout: Layout,
    pub(crate) item: Item,
}

impl Store {
    /// What a layout's offset counts from.
    #[inline]
    pub(crate) fn base(&self) -> u64 {
        match self {
            Self::Mapped(mapped) => mapped.memory.address(),
            Self::Host { start, .. } => *start,
            Self::File(_) => 0,
        }
    }

    #[inline]
    pub(crate) fn site(&self) -> Site {
        match self {
            Self::Mapped(_) if self.pinned().is_some() => Site::Pinned,
            Self::Mapped(_) => Site::Device,
            Self::Host { vec: Some(_), .. } => Site::Taken,
            Self::Host { .. } => Site::Borrowed,
            Self::File(_) => Site::File,
        }
    }

    #[inline]
    pub(crate) fn mapped(&self) -> Option<&Mapped> {
        if let Self::Mapped(mapped) = self { Some(mapped) } else { None }
    }

    #[inline]
    pub(crate) fn pinned(&self) -> Option<&PinnedMemory> {
        self.mapped()?.memory.pinned()
    }

    /// Pinned memory as ordinary memory, for whoever keeps all other uses away.
    pub(crate) fn as_host(&self) -> Self {
        Self::Host { start: self.base(), is_bool: false, vec: None }
    }

    pub(crate) fn file(&self) -> Option<&SourceFile> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    /// Borrowed memory is the same only as itself, since Rust keeps it from overlapping what is written.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Mapped(a), Self::Mapped(b)) => a.memory.is_same(&b.memory),
            (Self::Host { start: a, .. }, Self::Host { start: b, .. }) => a == b,
            (Self::File(a), Self::File(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

impl End {
    /// Keeps queued work and guards away from the elements, if they are pinned. It waits for that work.
    pub(crate) fn reserve(&self, mode: AccessMode) -> Result<Option<Reservation>> {
        self.store.pinned().map(|memory| memory.reserve(self.layout.footprint()?, mode)).transpose()
    }

    /// Refuses elements that are pinned and have a conflicting guard. It waits for nothing.
    pub(crate) fn expect_unguarded(&self, mode: AccessMode) -> Result<()> {
        let check = |memory: &PinnedMemory| {
            memory.strided_access(self.layout.footprint()?, mode)?.expect_unguarded()
        };
        self.store.pinned().map_or(Ok(()), check)
    }

    /// Whether the two differ only in where they lie.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.layout, &other.layout);
        (self.item, &ours.shape) == (other.item, &theirs.shape)
            && (ours.len() == 0 || ours.axes().eq(theirs.axes()))
    }

    pub(crate) fn overlaps(&self, other: &Self) -> Result<bool> {
        let both = self.store.mapped().zip(other.store.mapped());
        Ok(both.is_some_and(|(ours, theirs)| ours.memory.shares_bytes_with(&theirs.memory))
            && self.addresses()?.overlaps(&other.addresses()?))
    }

    pub(crate) fn addresses(&self) -> Result<Footprint> {
        self.layout.footprint_at(self.store.base() as usize)
    }
}

impl PartialEq for End {
    fn eq(&self, other: &Self) -> bool {
        self.store.is_same(&other.store)
            && self.layout.offset == other.layout.offset
            && self.is_like(other)
    }
}

impl fmt::Debug for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Layout { shape, strides, .. } = &self.layout;
        write!(f, "{shape:?} of {} with strides {strides:?} in ", self.item)?;
        match &self.store {
            Store::Mapped(mapped) => write!(f, "{}", mapped.memory.kind()),
            Store::Host { .. } => f.write_str("host memory"),
            Store::File(_) => f.write_str("a file"),
        }
    }
}
