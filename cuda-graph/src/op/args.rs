//! The types of a kernel's parameters, and the packing of its arguments by C's layout rules. A
//! kernel that has them elsewhere moves them afterwards.

use std::{any::TypeId, marker::PhantomData};

use bytemuck::Pod;
use cuda_handles::{AccessMode, ParamKind, sys::CUtensorMap};

use super::{
    condition::Condition,
    signature::Given,
    uses::{Field, Uses},
};
use crate::memory::buffer::{Buffer, Memory, Requirement};

/// A size and an alignment in bytes. Outside this crate it has no name, which seals the traits.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub(super) size: usize,
    pub(super) align: usize,
    /// Whether it has a pointer that the kernel may write through.
    pub(super) writes: bool,
}

impl Extent {
    pub(super) const EMPTY: Self = Self { size: 0, align: 1, writes: false };

    const fn of<T>() -> Self {
        Self { size: size_of::<T>(), align: align_of::<T>(), writes: false }
    }

    /// Of a signature's parameters in a row, with no padding after the last.
    #[inline]
    pub(super) fn of_all<S: Signature>() -> Self {
        let mut all = Self::EMPTY;
        S::extents(|field| _ = all.append(field));
        all
    }

    /// Appends a field, and returns its offset.
    #[inline]
    pub(super) fn append(&mut self, field: Self) -> usize {
        let offset = self.size.next_multiple_of(field.align);
        let (align, writes) = (self.align.max(field.align), self.writes | field.writes);
        *self = Self { size: offset + field.size, align, writes };
        offset
    }
}

/// Writes arguments into zeroed bytes, and collects what they use. Once inlined, its offsets are
/// constants.
#[derive(Debug)]
pub struct Packer<'a> {
    bytes: &'a mut [u8],
    end: usize,
    uses: &'a mut Uses,
}

impl<'a> Packer<'a> {
    /// `bytes` has the size of the signature that will be packed.
    #[inline]
    pub(super) fn new(bytes: &'a mut [u8], uses: &'a mut Uses) -> Self {
        Self { bytes, end: 0, uses }
    }

    #[inline]
    fn pad_to(&mut self, align: usize) {
        self.end = self.end.next_multiple_of(align);
    }

    #[inline]
    fn value<T: Pod>(&mut self, value: &T) {
        self.pad_to(align_of::<T>());
        self.bytes[self.end..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(value));
        self.end += size_of::<T>();
    }
}

/// The type of one kernel parameter: any [`Pod`] by value, a [`DevicePtr`], a [`ConstPtr`], a
/// [`TensorMap`], a [`Condition`] or a [`Struct`].
pub trait ParamType {
    #[doc(hidden)]
    fn extent() -> Extent;
    #[doc(hidden)]
    fn given() -> Given;
}

/// A value for a parameter of type `P`.
#[diagnostic::on_unimplemented(message = "`{Self}` is no argument for a parameter of type `{P}`")]
pub trait Arg<P> {
    #[doc(hidden)]
    fn pack(self, packer: &mut Packer<'_>);
}

/// The types of a kernel's parameters, in order: a tuple of up to 24 [`ParamType`]s, or an array of
/// them.
///
/// | Parameter in C++ | Type in the signature | Argument of a launch |
/// |---|---|---|
/// | a number, or a struct without pointers | any [`Pod`] type | the value |
/// | `T*` | [`DevicePtr<T>`] | `&buffer`, or an `Option` of that |
/// | `const T*` | [`ConstPtr<T>`] | the same |
/// | `const __grid_constant__ CUtensorMap` | [`TensorMap<DevicePtr<T>>`](TensorMap), or with a `ConstPtr` | `(&map, &buffer)` |
/// | `cudaGraphConditionalHandle` | [`Condition`] | `&condition` |
/// | a struct of those | [`Struct<(..)>`](Struct) | a tuple of their arguments |
///
/// So `void scale(float *x, float factor, unsigned len)` has the signature
/// `(DevicePtr<f32>, f32, u32)`. A single parameter needs its comma, as in `(DevicePtr<f32>,)`.
///
/// This trait is sealed, as are [`ParamType`], [`Arg`] and [`Args`]: other crates cannot implement
/// them.
pub trait Signature {
    #[doc(hidden)]
    fn extents(visit: impl FnMut(Extent));
    #[doc(hidden)]
    fn all_given() -> Vec<Given>;
}

/// One [`Arg`] for each parameter of the signature `S`.
#[diagnostic::on_unimplemented(message = "`{Self}` are not arguments for the signature `{S}`")]
pub trait Args<S> {
    #[doc(hidden)]
    fn pack_all(self, packer: &mut Packer<'_>);
}

impl<T: Pod> ParamType for T {
    fn extent() -> Extent {
        Extent::of::<T>()
    }

    fn given() -> Given {
        Given::plain::<T>()
    }
}

impl<T: Pod> Arg<T> for T {
    #[inline]
    fn pack(self, packer: &mut Packer<'_>) {
        packer.value(&self);
    }
}

/// A parameter `T*`. Its argument is a reference to a [`Buffer`], or an `Option` of one, where
/// `None` is null. The buffer counts as written, so use a [`ConstPtr`] for one that the kernel only
/// reads.
#[derive(Debug)]
pub struct DevicePtr<T>(PhantomData<T>);

/// A parameter `const T*`. It takes the same arguments as a [`DevicePtr`], but the buffer counts as
/// only read. So a replay lets the steps that read it run side by side, and the host can read a
/// pinned one meanwhile.
///
/// [`Module::kernel`](crate::Module::kernel) refuses this type where the PTX has a store through
/// the pointer.
#[derive(Debug)]
pub struct ConstPtr<T>(PhantomData<T>);

/// A parameter `const __grid_constant__ CUtensorMap`, through which Hopper's tensor memory
/// accelerator reaches a buffer. `P` is a [`DevicePtr`], or a [`ConstPtr`] if the kernel only loads
/// through the map.
///
/// Its argument is the map, from one of the driver's `cuTensorMapEncode` functions, and the buffer
/// that the map describes. That is held and guarded like any other argument.
///
/// `ALIGN` matters only for a field of a [`Struct`]. It is the alignment in the `cuda.h` that the
/// kernel was compiled with: 128 in CUDA 13.0, and 64 in 12.4.
///
/// ```
/// use cuda_graph::{sys::CUtensorMap, *};
///
/// // extern "C" __global__ void sum(const __grid_constant__ CUtensorMap map, float *out)
/// type Sum = Kernel<(TensorMap<ConstPtr<f32>>, DevicePtr<f32>)>;
///
/// /// # Safety
/// /// `map` describes elements of `x`, and `out` is not empty.
/// unsafe fn sum(
///     kernel: &Sum,
///     map: &CUtensorMap,
///     x: &DeviceBuffer<f32>,
///     out: &DeviceBuffer<f32>,
/// ) -> Launch {
///     // SAFETY: the caller's promise.
///     unsafe { kernel.launch(Grid::new(1, 128), ((map, x), out)) }
/// }
/// ```
#[derive(Debug)]
pub struct TensorMap<P, const ALIGN: usize = 128>(PhantomData<P>);

macro_rules! pointer {
    ($pointer:ident, $mode:expr) => {
        impl<T: Pod> ParamType for $pointer<T> {
            fn extent() -> Extent {
                Extent { writes: $mode == AccessMode::Write, ..Extent::of::<u64>() }
            }

            fn given() -> Given {
                let const_pointers = Vec::from_iter(($mode == AccessMode::Read).then_some(0));
                let pointee = Some(TypeId::of::<T>());
                Given { const_pointers, pointee, ..Given::of::<Self>(ParamKind::Integer) }
            }
        }

        impl<T: Pod, M: Memory> Arg<$pointer<T>> for &Buffer<T, M> {
            #[inline]
            fn pack(self, packer: &mut Packer<'_>) {
                packer.value(&self.start());
                packer.uses.buffer(Field::arg(packer.end - size_of::<u64>()), self, $mode);
            }
        }

        impl<T: Pod, const ALIGN: usize> ParamType for TensorMap<$pointer<T>, ALIGN> {
            fn extent() -> Extent {
                const { assert!(ALIGN == 64 || ALIGN == 128, "a tensor map is aligned to 64 or 128") };
                Extent { size: size_of::<CUtensorMap>(), align: ALIGN, writes: $mode == AccessMode::Write }
            }

            fn given() -> Given {
                Given::of::<Self>(ParamKind::Untyped)
            }
        }

        impl<T: Pod, M: Memory, const ALIGN: usize> Arg<TensorMap<$pointer<T>, ALIGN>>
            for (&CUtensorMap, &Buffer<T, M>)
        {
            fn pack(self, packer: &mut Packer<'_>) {
                packer.pad_to(ALIGN);
                packer.uses.buffer(Field::arg(packer.end), self.1, $mode);
                packer.value(&self.0.opaque);
            }
        }

        impl<T: Pod, M: Memory> Arg<$pointer<T>> for Option<&Buffer<T, M>> {
            fn pack(self, packer: &mut Packer<'_>) {
                match self {
                    Some(buffer) => Arg::<$pointer<T>>::pack(buffer, packer),
                    None => packer.value(&0u64),
                }
            }
        }
    };
}

pointer!(DevicePtr, AccessMode::Write);
pointer!(ConstPtr, AccessMode::Read);

impl ParamType for Condition {
    fn extent() -> Extent {
        Extent::of::<u64>()
    }

    fn given() -> Given {
        Given::of::<Self>(ParamKind::Integer)
    }
}

impl Arg<Condition> for &Condition {
    fn pack(self, packer: &mut Packer<'_>) {
        packer.value(&self.raw);
        let field = Field::arg(packer.end - size_of::<u64>());
        packer.uses.require(field, Requirement::Declared(self.id.clone()));
    }
}

/// A C struct passed by value, for one that holds pointers. `S` lists its fields, and its argument
/// is a tuple or an array of their arguments. Padding is added as C adds it, and structs nest.
///
/// `struct View { float *data; unsigned len; }` is `Struct<(DevicePtr<f32>, u32)>`, and takes
/// `(&buffer, 100)`. A struct without pointers can also be any `#[repr(C)]` type that is [`Pod`]:
///
/// ```
/// use cuda_graph::bytemuck::{Pod, Zeroable};
///
/// #[derive(Clone, Copy, Pod, Zeroable)]
/// #[bytemuck(crate = "cuda_graph::bytemuck")] // unless you depend on it yourself
/// #[repr(C)]
/// struct Stencil {
///     weights: [f32; 49],
/// }
/// ```
#[derive(Debug)]
pub struct Struct<S>(PhantomData<S>);

impl<S: Signature> ParamType for Struct<S> {
    #[inline]
    fn extent() -> Extent {
        let extent = Extent::of_all::<S>();
        Extent { size: extent.size.next_multiple_of(extent.align), ..extent }
    }

    fn given() -> Given {
        let (mut whole, mut all) = (Given::of::<Self>(ParamKind::Untyped), Extent::EMPTY);
        let mut fields = S::all_given().into_iter();
        S::extents(|extent| {
            let start = all.append(extent);
            let offsets = fields.next().into_iter().flat_map(|field| field.const_pointers);
            whole.const_pointers.extend(offsets.map(|offset| start + offset));
        });
        whole
    }
}

impl<S: Signature, A: Args<S>> Arg<Struct<S>> for A {
    #[inline]
    fn pack(self, packer: &mut Packer<'_>) {
        let align = Struct::<S>::extent().align;
        packer.pad_to(align);
        self.pack_all(packer);
        packer.pad_to(align);
    }
}

impl<P: ParamType, const N: usize> Signature for [P; N] {
    fn extents(visit: impl FnMut(Extent)) {
        std::iter::repeat_n(P::extent(), N).for_each(visit);
    }

    fn all_given() -> Vec<Given> {
        vec![P::given(); N]
    }
}

impl<P, A: Arg<P>, const N: usize> Args<[P; N]> for [A; N] {
    fn pack_all(self, packer: &mut Packer<'_>) {
        self.into_iter().for_each(|arg| arg.pack(packer));
    }
}

impl Signature for () {
    fn extents(_: impl FnMut(Extent)) {}

    fn all_given() -> Vec<Given> {
        Vec::new()
    }
}

impl Args<()> for () {
    fn pack_all(self, _: &mut Packer<'_>) {}
}

macro_rules! tuples {
    () => {};
    ($head:tt $($tail:tt)*) => {
        tuple!($head $($tail)*);
        tuples!($($tail)*);
    };
}

macro_rules! tuple {
    ($(($param:ident $arg:ident))+) => {
        impl<$($param: ParamType),+> Signature for ($($param,)+) {
            #[inline]
            fn extents(mut visit: impl FnMut(Extent)) {
                $(visit($param::extent());)+
            }

            fn all_given() -> Vec<Given> {
                vec![$($param::given()),+]
            }
        }

        impl<$($param, $arg: Arg<$param>),+> Args<($($param,)+)> for ($($arg,)+) {
            #[inline]
            #[allow(non_snake_case)]
            fn pack_all(self, packer: &mut Packer<'_>) {
                let ($($arg,)+) = self;
                $($arg.pack(packer);)+
            }
        }
    };
}

tuples! {
    (P1 A1) (P2 A2) (P3 A3) (P4 A4) (P5 A5) (P6 A6) (P7 A7) (P8 A8) (P9 A9) (P10 A10) (P11 A11)
    (P12 A12) (P13 A13) (P14 A14) (P15 A15) (P16 A16) (P17 A17) (P18 A18) (P19 A19) (P20 A20)
    (P21 A21) (P22 A22) (P23 A23) (P24 A24)
}
