//! Parameters: what they can be, and their keys.

use std::{any::Any, fmt, marker::PhantomData, ops::Deref, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{DeviceMemory, Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

use crate::{
    base::{grid::Grid, id::GraphId},
    memory::{
        buffer::{Buffer, Memory},
        view::View,
    },
};

/// What a [`Parameter`] can be: a [`Buffer`], a [`View`] of one, a [`BufferList`], a [`Grid`], or
/// any [`Pod`] scalar or struct.
///
/// Use an [`AnyBuffer`](crate::AnyBuffer) for a parameter that is on the device at some times and
/// pinned at others. This trait is sealed.
pub trait Value: Comparable {}

/// Seals [`Value`].
pub trait Comparable: Any + Clone + Send + Sync {
    fn is_same(&self, other: &Self) -> bool;
}

impl<V: Comparable> Value for V {}

/// By bits, which tell the two zeros apart.
impl<T: Pod + Send + Sync> Comparable for T {
    fn is_same(&self, other: &Self) -> bool {
        bytemuck::bytes_of(self) == bytemuck::bytes_of(other)
    }
}

impl<T: Pod, M: Memory> Comparable for Buffer<T, M> {
    fn is_same(&self, other: &Self) -> bool {
        self == other
    }
}

impl<T: 'static, M: Memory> Comparable for View<T, M> {
    fn is_same(&self, other: &Self) -> bool {
        self == other
    }
}

/// The [`Value`]s that can be [swapped](crate::Rebind::swap): buffers, views of them, and lists of
/// them.
///
/// No other type can be one, since a kernel was vouched for only with the scalars that it was
/// given:
///
/// ```compile_fail,E0277
/// # use cuda_graph::bytemuck::{Pod, Zeroable};
/// #[derive(Clone, Copy)]
/// struct Count(u32);
/// # unsafe impl Zeroable for Count {}
/// # unsafe impl Pod for Count {}
/// impl cuda_graph::Swappable for Count {}
/// ```
pub trait Swappable: Value + Shaped {}

impl<V: Value + Shaped> Swappable for V {}

/// Seals [`Swappable`].
pub trait Shaped {
    /// How `new` differs from this in more than its memory, if it does.
    fn mismatch(&self, new: &Self) -> Option<String>;
}

impl<T: Pod, M: Memory> Shaped for Buffer<T, M> {
    #[inline]
    fn mismatch(&self, new: &Self) -> Option<String> {
        let (old, new) = (self.len(), new.len());
        (old != new).then(|| format!("has {old} elements and the new buffer {new}"))
    }
}

impl<T: 'static, M: Memory> Shaped for View<T, M> {
    fn mismatch(&self, new: &Self) -> Option<String> {
        (!self.end.is_like(&new.end)).then(|| format!("is {self:?} and the new view {new:?}"))
    }
}

impl Comparable for Grid {
    fn is_same(&self, other: &Self) -> bool {
        self == other
    }
}

/// Any number of buffers as one [`Parameter`], such as the caches of all layers. It dereferences to
/// a slice of them, and is cheap to clone.
///
/// [`swap`](crate::Rebind::swap) takes a list that has as many buffers, of the same lengths. It
/// patches only the steps whose work then differs.
pub struct BufferList<T, M = DeviceMemory>(Arc<[Buffer<T, M>]>);

impl<T, M> Clone for BufferList<T, M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T, M> Deref for BufferList<T, M> {
    type Target = [Buffer<T, M>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T, M> From<Vec<Buffer<T, M>>> for BufferList<T, M> {
    fn from(buffers: Vec<Buffer<T, M>>) -> Self {
        Self(buffers.into())
    }
}

impl<T, M> FromIterator<Buffer<T, M>> for BufferList<T, M> {
    fn from_iter<I: IntoIterator<Item = Buffer<T, M>>>(buffers: I) -> Self {
        Self(buffers.into_iter().collect())
    }
}

impl<T: Pod, M: Memory> fmt::Debug for BufferList<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: Pod, M: Memory> Comparable for BufferList<T, M> {
    fn is_same(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T: Pod, M: Memory> Shaped for BufferList<T, M> {
    fn mismatch(&self, new: &Self) -> Option<String> {
        if self.len() != new.len() {
            return Some(format!("has {} buffers and the new list {}", self.len(), new.len()));
        }
        let mut pairs = self.iter().zip(new.iter()).enumerate();
        pairs.find_map(|(index, (old, new))| {
            Some(format!("at index {index} {}", old.mismatch(new)?))
        })
    }
}

/// A value whose type its [`Parameter`] knows.
pub(crate) type Bound = Arc<dyn Any + Send + Sync>;

/// How many parameters a replay had before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ParameterIndex(pub(crate) usize);

/// The description that has declared a parameter, and its index there.
pub(super) type Key = (GraphId, ParameterIndex);

/// The key to a named value of type `V`, which any number of a [`Replay`](crate::Replay)'s steps
/// can use. It comes from [`ReplayBuilder::parameter`](crate::ReplayBuilder::parameter).
///
/// Closures copy the key, and give it to [`Values::get`](crate::Values::get). The same key works on
/// each [instance](crate::Replay::instance) of the replay, and on each replay that
/// [includes](super::Sequence::include) it.
pub struct Parameter<V> {
    key: Key,
    name: ShortName,
    value: PhantomData<fn(V) -> V>,
}

/// The start of a parameter's name, for the errors of a replay that does not know the key.
#[derive(Clone, Copy)]
struct ShortName([u8; 32]);

impl ShortName {
    fn of(name: &str) -> Self {
        let (mut bytes, len) = ([0; 32], name.len().min(32));
        bytes[..len].copy_from_slice(&name.as_bytes()[..len]);
        Self(bytes)
    }

    fn as_str(&self) -> &str {
        self.0.utf8_chunks().next().map_or("", |whole| whole.valid().trim_end_matches('\0'))
    }
}

impl<V> Clone for Parameter<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Parameter<V> {}

impl<V> fmt::Debug for Parameter<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "parameter `{}`", self.name.as_str())
    }
}

/// The parameters of one description. Inputs, outputs and scratch buffers are among them.
#[derive(Clone)]
pub(crate) struct Parameters {
    pub(crate) id: GraphId,
    /// With its name.
    all: Vec<(Key, Arc<str>)>,
    /// Those that other descriptions have declared.
    included: FxHashMap<Key, ParameterIndex>,
}

impl Parameters {
    pub(super) fn new() -> Self {
        Self { id: GraphId::new(), all: Vec::new(), included: FxHashMap::default() }
    }

    pub(super) fn declare<V>(&mut self, name: Arc<str>) -> Parameter<V> {
        let key = (self.id, ParameterIndex(self.all.len()));
        let parameter = Parameter { key, name: ShortName::of(&name), value: PhantomData };
        self.all.push((key, name));
        parameter
    }

    /// Takes in one of `other`'s, unless this has it already, and returns its index here.
    pub(super) fn include(&mut self, other: &Self, index: ParameterIndex) -> ParameterIndex {
        let (key, name) = &other.all[index.0];
        *self.included.entry(*key).or_insert_with(|| {
            self.all.push((*key, name.clone()));
            ParameterIndex(self.all.len() - 1)
        })
    }

    /// The index here of one of `other`'s, if this has it.
    pub(super) fn included_index(
        &self,
        other: &Self,
        index: ParameterIndex,
    ) -> Option<ParameterIndex> {
        self.included.get(&other.all[index.0].0).copied()
    }

    pub(crate) fn name(&self, index: ParameterIndex) -> &str {
        &self.all[index.0].1
    }

    #[inline]
    pub(crate) fn index_of<V>(
        &self,
        Parameter { key, name, .. }: Parameter<V>,
    ) -> Result<ParameterIndex> {
        if key.0 == self.id { Ok(key.1) } else { self.index_of_included(key, &name) }
    }

    #[inline(never)]
    fn index_of_included(&self, key: Key, name: &ShortName) -> Result<ParameterIndex> {
        self.included.get(&key).copied().ok_or_else(|| {
            Error::new(ErrorKind::WrongGraph, "it belongs to another replay")
                .reporting(format_args!("use parameter `{}`", name.as_str()))
                .with_label(Some(name.as_str()))
        })
    }

    /// The value of `parameter` among `all`, which are by index.
    #[inline]
    pub(crate) fn value_in<'a, V: Any>(
        &self,
        all: &'a [Bound],
        parameter: Parameter<V>,
    ) -> Result<(ParameterIndex, &'a V)> {
        let index = self.index_of(parameter)?;
        all[index.0].downcast_ref().map(|value| (index, value)).ok_or_else(|| self.withheld(index))
    }

    /// Only a block that is recorded again is shown a placeholder of another type.
    #[cold]
    fn withheld(&self, index: ParameterIndex) -> Error {
        Error::new(
            ErrorKind::InvalidArgument,
            "the block allocates, and did not ask for it when it was first recorded",
        )
        .reporting(format_args!("use parameter `{}`", self.name(index)))
        .advising("ask for it each time")
    }
}
