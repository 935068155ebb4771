//! What an operation uses, and for which of its fields.
#![allow(unsafe_code)]

use std::{ops::Range, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{
    Access, AccessMode, Context, ContextId, Error, ErrorKind, Footprint, Owner, PagingClaim,
    Result, Span, sys::CUdeviceptr,
};
use smallvec::SmallVec;

use crate::{
    base::id::{AllocationId, ConditionId},
    memory::buffer::{Buffer, Memory, Requirement},
    strided::element::ElementType,
};

/// A partial update lets go of what was used for the fields that it replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    /// The operation as such.
    Whole,
    /// All that was declared for another library's work.
    Foreign,
    /// The kernel's module, or the event.
    Function,
    /// The pointer or condition at this offset in a kernel's arguments, which take at most 32 KiB.
    Arg(u16),
    Source,
    Destination,
}

impl Field {
    #[inline]
    pub(crate) fn arg(offset: usize) -> Self {
        u16::try_from(offset).map_or(Self::Whole, Self::Arg)
    }

    /// Whether it lies within these bytes of a kernel's arguments.
    pub(crate) fn is_within(self, bytes: &Range<usize>) -> bool {
        matches!(self, Self::Arg(at) if bytes.contains(&at.into()))
    }
}

/// An owner, and the bytes that the operation uses through it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hold {
    pub(crate) owner: Owner,
    /// Those of a [`Span`], which lie here so that its padding has room for the field.
    addresses: Range<u64>,
    mode: AccessMode,
    field: Field,
    /// That of the buffer, if it is known.
    pub(crate) element: Option<ElementType>,
}

impl Hold {
    #[inline(always)]
    pub(crate) fn into_operand(self) -> (Owner, Option<Span>) {
        let span = self.span();
        (self.owner, span)
    }

    pub(crate) fn field(&self) -> Field {
        self.field
    }

    /// As [`span`](Self::span), also for an empty buffer.
    #[inline]
    pub(crate) fn place(&self) -> Option<Span> {
        let Range { start, end } = self.addresses;
        (end > 0).then_some(Span { start, end, mode: self.mode })
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Option<Span> {
        let Range { start, end } = self.addresses;
        (start < end).then_some(Span { start, end, mode: self.mode })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Uses {
    pub(crate) holds: SmallVec<[Hold; 3]>,
    /// That of all operands. The owners keep it alive.
    context: Option<ContextId>,
    constraints: Option<Box<Constraints>>,
}

/// What a kernel on device buffers does not have.
#[derive(Clone, Debug, Default)]
struct Constraints {
    requirements: Vec<(Field, Requirement)>,
    /// The first thing wrong with the description. Every target refuses the operation with it.
    defect: Option<Error>,
}

impl Uses {
    /// What holds ordinary host memory, with that memory's address and size. It has a defect if
    /// that is pinned.
    pub(crate) fn of_pageable<T: Pod + Send + Sync>(
        elements: Arc<[T]>,
    ) -> (Self, CUdeviceptr, usize) {
        let (address, len) =
            (elements.as_ptr().expose_provenance() as u64, size_of_val(&*elements));
        let mut uses = Self::default();
        match PagingClaim::pageable(address as usize..address as usize + len) {
            Ok(claim) => {
                uses.keep(Field::Whole, Owner::with_bytes(Arc::new((claim, elements)), len))
            }
            Err(error) => uses.reject(error),
        }
        (uses, address, len)
    }

    /// Holds what is no memory that the host could read.
    #[inline]
    pub(crate) fn keep(&mut self, field: Field, owner: Owner) {
        self.access(field, owner, Span::new(0, 0, AccessMode::Read));
    }

    #[inline(always)]
    pub(crate) fn access(&mut self, field: Field, owner: Owner, span: Span) {
        self.hold(field, owner, span, None);
    }

    #[inline(always)]
    fn hold(
        &mut self,
        field: Field,
        owner: Owner,
        Span { start, end, mode }: Span,
        element: Option<ElementType>,
    ) {
        #[cold]
        fn spill(uses: &mut Uses, hold: Hold) {
            uses.holds.push(hold);
        }
        let len = self.holds.len();
        if self.holds.spilled() || len == self.holds.inline_size() {
            return spill(self, Hold { owner, addresses: start..end, mode, field, element });
        }
        // `push` makes it on the stack, and the copy from there has to wait for those stores.
        // SAFETY: the test above has shown that the list is inline and not full. The element behind
        // its last is initialized before the length covers it.
        unsafe {
            let place = self.holds.as_mut_ptr().add(len);
            place.write(Hold { owner, addresses: start..end, mode, field, element });
            self.holds.set_len(len + 1);
        }
    }

    /// Notes where an empty operand lies, in an operation that holds other memory in its place.
    pub(super) fn note_empty(&mut self, field: Field, address: CUdeviceptr, mode: AccessMode) {
        let stand_in = self.owners_for(field).next().cloned();
        if let Some(stand_in) = stand_in {
            self.access(field, stand_in, Span::new(address, 0, mode));
        }
    }

    #[inline(always)]
    pub(crate) fn operand(&mut self, field: Field, context: ContextId, owner: Owner) {
        self.keep(field, owner);
        self.expect_context(context);
    }

    #[inline(always)]
    fn expect_context(&mut self, context: ContextId) {
        if *self.context.get_or_insert(context) != context {
            self.reject_mixed_contexts();
        }
    }

    #[inline]
    pub(crate) fn buffer<T: Pod, M: Memory>(
        &mut self,
        field: Field,
        buffer: &Buffer<T, M>,
        mode: AccessMode,
    ) {
        let span = Span::new(buffer.start(), buffer.bytes().len(), mode);
        self.strided(
            field,
            buffer.context(),
            buffer.memory(),
            || Ok(buffer.bytes().into()),
            (span, ElementType::of::<T>()),
        );
    }

    /// As [`buffer`](Self::buffer), for bytes with gaps within `span`. Few kinds of memory ask what
    /// they are.
    #[inline(always)]
    pub(crate) fn strided(
        &mut self,
        field: Field,
        context: &crate::device::context::Context,
        memory: &impl Memory,
        bytes: impl FnOnce() -> Result<Footprint>,
        (span, element): (Span, Option<ElementType>),
    ) {
        self.hold(field, memory.owner(), span, element);
        self.expect_context(context.handle().id());
        match memory.requirement(bytes, span.mode) {
            Some(Ok(requirement)) => self.require(field, requirement),
            Some(Err(error)) => self.reject(error),
            None => {}
        }
    }

    pub(super) fn require(&mut self, field: Field, requirement: Requirement) {
        self.constraints.get_or_insert_default().requirements.push((field, requirement));
    }

    #[cold]
    fn reject_mixed_contexts(&mut self) {
        let cause = "its operands belong to different contexts";
        self.reject(Error::new(ErrorKind::WrongContext, cause));
    }

    #[cold]
    pub(crate) fn reject(&mut self, error: Error) {
        self.constraints.get_or_insert_default().defect.get_or_insert(error);
    }

    /// Adds all that `other` uses, for the fields that `rename` makes of its own.
    pub(crate) fn merge(&mut self, other: &Self, rename: impl Fn(Field) -> Field) {
        let renamed = |hold: &Hold| Hold { field: rename(hold.field), ..hold.clone() };
        self.holds.extend(other.holds.iter().map(renamed));
        other.requirements().for_each(|(field, c)| self.require(rename(*field), c.clone()));
        other.context.inspect(|&context| self.expect_context(context));
        other.defect().inspect(|&defect| self.reject(defect.clone()));
    }

    /// Adds the owners of `other` and its pinned memory, and nothing that belongs to its graph.
    pub(crate) fn merge_memory(&mut self, other: &Self) {
        self.holds.extend(other.holds.iter().cloned());
        for access in other.accesses() {
            self.require(Field::Whole, Requirement::Unguarded(access));
        }
    }

    pub(crate) fn forget(&mut self, is_replaced: impl Fn(Field) -> bool) {
        self.holds.retain(|hold| !is_replaced(hold.field));
        if let Some(constraints) = &mut self.constraints {
            constraints.requirements.retain(|&(field, _)| !is_replaced(field));
        }
    }

    pub(crate) fn assume_written(&mut self, is_meant: impl Fn(Field) -> bool) {
        for hold in self.holds.iter_mut().filter(|hold| is_meant(hold.field)) {
            hold.mode = AccessMode::Write;
        }
        for (field, requirement) in self.constraints.iter_mut().flat_map(|it| &mut it.requirements)
        {
            if let (true, Requirement::Unguarded(access)) = (is_meant(*field), requirement) {
                access.assume_written();
            }
        }
    }

    /// Puts all owners behind one, which is cheap to hand to many of another library's nodes. It
    /// has no size of its own.
    pub(crate) fn bundle(&mut self) {
        self.lend();
        let owners: Vec<_> = self.holds.drain(..).map(|hold| hold.owner).collect();
        self.access(Field::Foreign, Owner::new(Arc::new(owners)), Span::UNKNOWN);
    }

    /// Notes that work which the library does not see can reach the memory.
    #[cold]
    pub(crate) fn lend(&self) {
        self.owners().for_each(Owner::lend);
    }

    #[inline]
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        self.holds.iter().filter_map(Hold::span)
    }

    #[inline]
    pub(crate) fn has_write(&self) -> bool {
        self.holds.iter().any(|hold| hold.mode == AccessMode::Write)
    }

    /// Whether it uses memory in this way through a pointer within these bytes of a kernel's
    /// arguments.
    pub(crate) fn has(&self, args: &Range<usize>, mode: AccessMode) -> bool {
        self.holds.iter().any(|hold| hold.field.is_within(args) && hold.mode == mode)
    }

    pub(crate) fn owners_for(&self, field: Field) -> impl Iterator<Item = &Owner> {
        self.holds.iter().filter(move |hold| hold.field == field).map(|hold| &hold.owner)
    }

    #[inline(always)]
    pub(crate) fn check(&self, context: &Context) -> Result<()> {
        if let Some(defect) = self.defect() {
            return Err(defect.clone());
        }
        self.context.map_or(Ok(()), |operands| context.expect_same(operands, "an operand"))
    }

    /// Whether dropping it would do nothing.
    #[inline(always)]
    pub(super) fn owns_nothing(&self) -> bool {
        let Self { holds, context: _, constraints } = self;
        constraints.is_none() & holds.is_empty() & !holds.spilled()
    }

    /// If so, it has no defect, and uses no pinned memory, graph allocation or condition.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.constraints.is_none()
    }

    #[inline]
    fn defect(&self) -> Option<&Error> {
        self.constraints.as_ref()?.defect.as_ref()
    }

    fn requirements(&self) -> impl Iterator<Item = &(Field, Requirement)> {
        self.constraints.iter().flat_map(|constraints| &constraints.requirements)
    }

    #[inline]
    pub(crate) fn owners(&self) -> impl Iterator<Item = &Owner> + Clone {
        self.holds.iter().map(|hold| &hold.owner)
    }

    pub(crate) fn accesses(&self) -> Vec<Access> {
        let accesses = self.requirements().filter_map(|(_, requirement)| match requirement {
            Requirement::Unguarded(access) => Some(access.clone()),
            _ => None,
        });
        accesses.collect()
    }

    #[inline]
    pub(crate) fn allocations(&self) -> impl Iterator<Item = AllocationId> {
        self.requirements().filter_map(|(_, requirement)| match requirement {
            Requirement::Allocated(id) => Some(*id),
            _ => None,
        })
    }

    pub(crate) fn conditions(&self) -> impl Iterator<Item = &ConditionId> {
        self.requirements().filter_map(|(_, requirement)| match requirement {
            Requirement::Declared(id) => Some(id),
            _ => None,
        })
    }

    /// Each condition among a kernel's arguments, with its offset.
    pub(crate) fn condition_args(&mut self) -> impl Iterator<Item = (usize, &mut ConditionId)> {
        let requirements =
            self.constraints.iter_mut().flat_map(|constraints| &mut constraints.requirements);
        requirements.filter_map(|requirement| match requirement {
            (Field::Arg(offset), Requirement::Declared(id)) => Some((usize::from(*offset), id)),
            _ => None,
        })
    }

    /// Whether both are [plain](Self::is_plain), are of one context and have as many owners.
    #[inline(always)]
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.is_plain()
            & other.is_plain()
            & (self.context == other.context)
            & (self.holds.len() == other.holds.len())
    }

    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.holds[..] == other.holds[..]
            && self.requirements().eq(other.requirements())
            && self.defect().or(other.defect()).is_none()
    }
}
