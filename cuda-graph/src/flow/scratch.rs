//! Scratch buffers, as a program declares them and its steps ask for them.

use std::{cell::RefCell, fmt, marker::PhantomData, ops::Range, sync::Arc};

use bytemuck::Pod;
use cuda_handles::Result;

use super::{Parameter, ParameterIndex, Values, values::Requests};
use crate::{
    base::error::invalid,
    device::context::Context,
    memory::buffer::{DeviceBuffer, byte_len},
    program::{Resource, ScratchId},
};

/// The key to a temporary buffer of a replay, from [`Sequence::scratch`](super::Sequence::scratch)
/// or [`scratch_uninit`](super::Sequence::scratch_uninit). Closures copy the key, and give it to
/// [`Values::scratch`].
///
/// The replay owns the memory and sizes it by a [`Length`], which can follow parameters. The steps
/// that use the buffer follow a change of its length as they would a parameter.
///
/// # Contents
///
/// A buffer keeps its contents through the passes of the loops within its body, and across yields
/// and resumes. If its length grows before a resume, the new elements are zero.
///
/// The replay keeps a buffer across a label only if some step needs it there. So if a rebind makes
/// a step use a buffer across a label for the first time, its contents are gone, and a resume is
/// refused until you [restart](crate::Replay::restart) the program.
///
/// # Placement
///
/// The buffers lie in one arena, at multiples of 256 bytes. Each
/// [instance](crate::Replay::instance) has an arena of its own, and the replays of a
/// [`ReplayCache`](crate::ReplayCache) share one.
///
/// - Once the buffers have more than 1 MiB in all, two share bytes if the edges already put every
///   use of one before every use of the other. Sharing never adds an edge.
/// - The buffers of steps with [edges of your own](crate::ReplayBuilder::add) do not share with
///   each other.
/// - A buffer that is used on both sides of a label has an allocation of its own.
/// - A buffer that outgrows its room gets at least half as much again, and all buffers are then
///   placed anew.
///
/// The places depend on the steps' accesses. So whenever the buffers are placed, a step that asks
/// for one is described more than once, at first with other memory. Keep the buffer nowhere but in
/// the step's work, and let the closure depend on the parameters alone.
pub struct Scratch<T>(pub(super) Parameter<ScratchId>, pub(super) PhantomData<fn(T) -> T>);

impl<T> Clone for Scratch<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Scratch<T> {}

impl<T> fmt::Debug for Scratch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scratch").field(&self.0).finish()
    }
}

type Derive = dyn Fn(&Values<'_>) -> Result<usize> + Send + Sync;

/// How many elements a [`Scratch`] buffer has. It is made from a number, from a [`Parameter`] that
/// is one, or [derived](Self::derived) from any parameters.
#[derive(Clone)]
pub struct Length(Arc<Derive>);

impl Length {
    /// A length that follows parameters as a step does:
    /// `Length::derived(move |v| Ok(v.get(x)?.len() * 2))`.
    pub fn derived(derive: impl Fn(&Values<'_>) -> Result<usize> + Send + Sync + 'static) -> Self {
        Self(Arc::new(derive))
    }
}

impl From<usize> for Length {
    fn from(len: usize) -> Self {
        Self::derived(move |_| Ok(len))
    }
}

impl From<Parameter<usize>> for Length {
    fn from(len: Parameter<usize>) -> Self {
        Self::derived(move |values| values.get(len).copied())
    }
}

impl From<Parameter<u32>> for Length {
    fn from(len: Parameter<u32>) -> Self {
        Self::derived(move |values| Ok(*values.get(len)? as usize))
    }
}

impl fmt::Debug for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Length").finish_non_exhaustive()
    }
}

pub(crate) struct ScratchPlan {
    /// Its value is the buffer's [`ScratchId`], and it counts as changed when the buffer moves or
    /// has another length.
    pub(crate) parameter: ParameterIndex,
    pub(crate) is_zeroed: bool,
    len: Length,
    byte_len: fn(usize) -> Result<usize>,
}

impl ScratchPlan {
    pub(super) fn new<T>(parameter: ParameterIndex, len: Length, is_zeroed: bool) -> Self {
        Self { parameter, is_zeroed, len, byte_len: byte_len::<T> }
    }

    pub(super) fn moved_to(&self, parameter: ParameterIndex) -> Self {
        Self { parameter, len: self.len.clone(), ..*self }
    }

    pub(crate) fn bytes(&self, values: &Values<'_>) -> Result<usize> {
        (self.len.0)(values).and_then(self.byte_len).map_err(|error| {
            let name = values.parameters.name(self.parameter);
            error
                .reporting(format_args!("find the length of scratch `{name}`"))
                .with_label(Some(name))
        })
    }
}

/// Memory for scratch buffers that have no place yet. A place depends on the steps' accesses, which
/// are known only once each has been described with some memory. That work never runs, so all steps
/// get the same.
pub(crate) struct Drafts {
    context: Context,
    /// The first that a step asks for, the second, and so on.
    buffers: RefCell<Vec<DeviceBuffer<u8>>>,
}

impl Drafts {
    pub(crate) fn new(context: &Context) -> Self {
        Self { context: context.clone(), buffers: RefCell::default() }
    }

    fn get(&self, number: usize, bytes: usize) -> Result<DeviceBuffer<u8>> {
        /// Most steps then need no new one.
        const LEAST: usize = 64 << 10;
        let mut buffers = self.buffers.borrow_mut();
        if buffers.get(number).is_none_or(|buffer| buffer.len() < bytes) {
            let larger = DeviceBuffer::zeroed(&self.context, bytes.max(LEAST))?;
            match buffers.get_mut(number) {
                Some(smaller) => *smaller = larger,
                None => buffers.push(larger),
            }
        }
        Ok(buffers[number].clone())
    }
}

/// Where the scratch buffers are, each with its size in bytes.
#[derive(Clone, Copy)]
pub(crate) enum ScratchView<'a> {
    /// For the closure of a [`Length`].
    Unsized,
    Drafted(&'a Drafts, &'a [usize]),
    /// Each buffer's room, which is empty if it has no place.
    Placed(&'a [DeviceBuffer<u8>], &'a [usize]),
}

impl Values<'_> {
    /// The memory that `scratch` has for this step. Other scratch buffers can have the same memory
    /// at other times, so put it nowhere but into the step's work.
    pub fn scratch<T: Pod>(&self, scratch: Scratch<T>) -> Result<DeviceBuffer<T>> {
        let (index, &id) = self.ask(scratch.0)?;
        let (Requests { named, lacks_room, .. }, resource) =
            (&mut *self.requests.borrow_mut(), Resource::Scratch(id));
        let mut asked = named.iter().filter(|(it, _)| matches!(it, Resource::Scratch(_)));
        let (count, known) = (asked.clone().count(), asked.position(|(it, _)| *it == resource));
        let found = match self.scratch {
            ScratchView::Unsized => Err(invalid("a length cannot depend on a scratch buffer")),
            ScratchView::Drafted(drafts, sizes) => {
                drafts.get(known.unwrap_or(count), sizes[id.0]).map(|room| (room, sizes[id.0]))
            }
            ScratchView::Placed(rooms, sizes) => {
                let (room, bytes) = (&rooms[id.0], sizes[id.0]);
                let is_in_the_way = |(other, own): &(Resource, Range<u64>)| {
                    *other != resource
                        && own.start < room.start() + room.len() as u64
                        && room.start() < own.end.max(own.start + 1)
                };
                *lacks_room |= room.len() < bytes.max(1) || named.iter().any(is_in_the_way);
                if *lacks_room {
                    Err(invalid("it needs a new place"))
                } else {
                    Ok((room.clone(), bytes))
                }
            }
        };
        let (room, bytes) = found.map_err(|error| {
            let name = self.parameters.name(index);
            error.reporting(format_args!("use scratch `{name}`")).with_label(Some(name))
        })?;
        named
            .extend(known.is_none().then(|| (resource, room.start()..room.start() + bytes as u64)));
        let start = room.bytes().start;
        Ok(DeviceBuffer::of(room.memory().clone(), start..start + bytes, room.context()))
    }
}
