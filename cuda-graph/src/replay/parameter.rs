//! Parameters, and their values as a step sees them.

use std::{any::Any, cell::RefCell, fmt, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use cuda_handles::{Error, ErrorKind, Result};
use smallvec::SmallVec;

use crate::{
    base::{error::invalid, grid::Grid, id::GraphId},
    memory::{
        buffer::{Buffer, Memory},
        view::View,
    },
};

/// What a [`Parameter`] can be: a [`Buffer`], a [`View`] of one, a [`Grid`], or any [`Pod`] scalar or struct.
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

/// The [`Value`]s that can be [swapped](crate::Rebind::swap): buffers, and views of them.
///
/// No other type can be one, since a kernel was vouched for only with the scalars that it was given:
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

/// A value whose type its [`Parameter`] knows.
pub(super) type Bound = Arc<dyn Any + Send + Sync>;

/// How many parameters were declared before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ParameterIndex(pub(super) usize);

/// A named value of type `V` that any number of a [`Replay`](crate::Replay)'s steps use. It is a
/// small key that closures copy, and serves each [instance](crate::Replay::instance) too.
pub struct Parameter<V> {
    replay: GraphId,
    pub(super) index: ParameterIndex,
    pub(super) name: &'static str,
    value: PhantomData<fn(V) -> V>,
}

impl<V: Value> Parameter<V> {
    pub(super) fn new(replay: GraphId, index: ParameterIndex, name: &'static str) -> Self {
        Self { replay, index, name, value: PhantomData }
    }

    /// The value that `find` has for this, among those of `replay`.
    #[inline]
    pub(super) fn value_in<'a>(
        &self,
        replay: GraphId,
        find: impl FnOnce(ParameterIndex) -> Option<&'a Bound>,
    ) -> Result<&'a V> {
        let value = (self.replay == replay).then(|| find(self.index)?.downcast_ref()).flatten();
        value.ok_or_else(|| {
            Error::new(ErrorKind::WrongGraph, "it belongs to another replay")
                .reporting(format_args!("use parameter `{}`", self.name))
                .with_label(Some(self.name))
        })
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
        write!(f, "parameter `{}`", self.name)
    }
}

pub(super) type Reads = SmallVec<[ParameterIndex; 4]>;

/// The parameters' values, for a closure that describes a step. The step is described again
/// whenever one that it has asked for changes.
pub struct Values<'a> {
    pub(super) replay: GraphId,
    pub(super) all: &'a [Bound],
    pub(super) is_block: bool,
    /// A parameter that the step is known to use, and that is left out of `reads`.
    pub(super) known: Option<ParameterIndex>,
    pub(super) reads: RefCell<Reads>,
}

impl<'a> Values<'a> {
    /// The value of `parameter`.
    #[inline]
    pub fn get<V: Value>(&self, parameter: Parameter<V>) -> Result<&'a V> {
        if self.is_block {
            self.expect_kept(parameter)?;
        }
        let value = parameter.value_in(self.replay, |index| self.all.get(index.0))?;
        if self.known != Some(parameter.index) {
            self.note(parameter.index);
        }
        Ok(value)
    }

    #[inline(never)]
    fn note(&self, read: ParameterIndex) {
        self.reads.borrow_mut().push(read);
    }

    #[cold]
    fn expect_kept<V>(&self, parameter: Parameter<V>) -> Result<()> {
        let value = self.all.get(parameter.index.0).filter(|_| parameter.replay == self.replay);
        if value.is_some_and(|value| value.is::<Unasked>()) {
            let cause = "the block allocates, and did not ask for it when it was first recorded";
            return Err(invalid(cause)
                .reporting(format_args!("use {parameter:?}"))
                .advising("ask for it each time"));
        }
        Ok(())
    }
}

/// Stands for the value of a parameter that a block has not asked for, when that is recorded again.
pub(super) struct Unasked;

impl fmt::Debug for Values<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Values({} parameters)", self.all.len())
    }
}
