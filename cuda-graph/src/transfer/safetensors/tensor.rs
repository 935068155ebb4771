//! One tensor of a file, or a slice of one.

use std::{
    ops::{Range, RangeBounds},
    sync::Arc,
};

use cuda_handles::{Error, ErrorKind, Result};

use super::{dtype::Dtype, header::Entry};
use crate::{
    base::error::invalid,
    memory::view::{End, InFile, Store, View},
    strided::{
        element::{Dynamic, ElementType, Item},
        host::SourceFile,
        layout::{Layout, MAX_RANK, byte_count, resolve},
    },
};

/// One tensor of a [`TensorFile`](super::TensorFile). It keeps its file open.
#[derive(Clone, Debug)]
pub struct Tensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: View<u8, InFile>,
    /// The number of its file among the model's.
    pub(super) shard: usize,
    /// If it is a slice.
    origin: Option<Box<Origin>>,
}

/// The whole tensor that a slice is of.
#[derive(Clone, Debug)]
struct Origin {
    shape: Vec<usize>,
    bytes: View<u8, InFile>,
    /// Where the slice starts on each axis.
    starts: Vec<usize>,
}

impl Tensor {
    /// The entry has been checked against the file, whose data starts at byte `data`.
    pub(super) fn new(
        name: String,
        entry: Entry,
        file: &Arc<SourceFile>,
        data: usize,
        shard: usize,
    ) -> Self {
        let (store, item) = (Store::File(file.clone()), Item::Number(ElementType::U8));
        let bytes = View::of(End { store, layout: Layout::run(entry.bytes(data), 1), item });
        Self { name, dtype: entry.dtype, shape: entry.shape, bytes, shard, origin: None }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The length of each axis, in elements of its own type.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its type as the file spells it, such as `BF16`.
    pub fn type_name(&self) -> String {
        self.dtype.to_string()
    }

    /// Its type, unless that is no [`ElementType`], as a packed type such as `F4` is not.
    pub fn element_type(&self) -> Option<ElementType> {
        self.dtype.element_type()
    }

    /// Its elements in the file, to copy in whole or in part.
    ///
    /// ```
    #[doc = example_model!()]
    /// # use cuda_graph::{DeviceBuffer, half::bf16, transfer::{convert, copy}};
    /// let model = TensorFile::open(path)?;
    /// let row = DeviceBuffer::<bf16>::zeroed(&context, 2)?;
    /// copy(convert(model.tensor("embedding")?.view()?.index(0, 1)?), &row, None)?;
    /// assert_eq!(row.to_vec()?, [2.0, 3.0].map(bf16::from_f32));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If it has no [`element_type`](Self::element_type), or more than [`MAX_RANK`] axes. Its
    /// [`bytes`](Self::bytes) can still be copied.
    pub fn view(&self) -> Result<View<Dynamic, InFile>> {
        let unsupported = || {
            let bits =
                self.dtype.bits().map(|bits| format!(", of {bits} bits,")).unwrap_or_default();
            let cause = format!("its type {}{bits} is none of the 15 element types", self.dtype);
            Error::new(ErrorKind::Unsupported, cause)
        };
        let view = self.element_type().ok_or_else(unsupported).and_then(|element| {
            let Some(origin) = &self.origin else {
                return self.bytes().reinterpret(element, &self.shape);
            };
            let whole = origin.bytes.clone().reinterpret(element, &origin.shape)?;
            let mut axes = origin.starts.iter().zip(&self.shape).enumerate();
            axes.try_fold(whole, |view, (axis, (&start, len))| view.slice(axis, start..start + len))
        });
        view.map_err(|error| {
            error.advising("copy its bytes").reporting(format_args!("view tensor `{}`", self.name))
        })
    }

    /// Its bytes, whatever its type. They have one axis, unless it is a slice whose bytes lie apart.
    pub fn bytes(&self) -> View<u8, InFile> {
        self.bytes.clone()
    }

    /// Where it lies among the model's files.
    pub(super) fn position(&self) -> (usize, usize) {
        (self.shard, self.bytes.end.layout.offset)
    }

    /// Gives a dense copy of its bytes its type and shape, or as much of them as a view can have.
    pub(super) fn shaped<P>(&self, bytes: View<u8, P>) -> Result<View<Dynamic, P>> {
        let fits =
            |shape: &[usize], size| shape.len() <= MAX_RANK && byte_count(shape, size).is_ok();
        if let Some(element) = self.element_type().filter(|it| fits(&self.shape, it.size())) {
            return bytes.reinterpret(element, &self.shape);
        }
        let rows = self.shape.split_last().and_then(|(last, rows)| {
            let bits = last.checked_mul(self.dtype.bits()?).filter(|bits| bits % 8 == 0)?;
            Some([rows, &[bits / 8]].concat()).filter(|shape| fits(shape, 1))
        });
        let shape = rows.unwrap_or_else(|| vec![bytes.len()]);
        bytes.reinterpret(ElementType::U8, &shape)
    }

    pub(super) fn len_of(&self, axis: usize) -> Result<usize> {
        let missing = || invalid(format!("{:?} has no axis {axis}", self.shape));
        self.shape.get(axis).copied().ok_or_else(missing)
    }

    /// Keeps the elements whose index along `axis` is in `range`.
    pub(super) fn narrow(&mut self, axis: usize, range: Range<usize>) -> Result<()> {
        let range = resolve((range.start_bound(), range.end_bound()), self.len_of(axis)?)?;
        let bits = self.dtype.bits().ok_or_else(|| {
            let cause = format!("the layout of its type {} is not known", self.dtype);
            Error::new(ErrorKind::Unsupported, cause).advising("load it whole")
        })?;
        let origin = self.origin.get_or_insert_with(|| {
            let starts = vec![0; self.shape.len()];
            Box::new(Origin { shape: self.shape.clone(), bytes: self.bytes.clone(), starts })
        });
        origin.starts[axis] += range.start;
        self.shape[axis] = range.len();
        self.bytes = origin.bytes_of(&self.shape, bits)?;
        Ok(())
    }
}

impl Origin {
    /// The bytes of the slice that has this shape, with as few axes as can be, so that any rank fits.
    fn bytes_of(&self, shape: &[usize], bits: usize) -> Result<View<u8, InFile>> {
        if shape.contains(&0) {
            return self.bytes.clone().slice(0, ..0);
        }
        // All in bits, and the fastest axis first. The header's check has shown that none overflows.
        let (mut lens, mut strides, mut first, mut stride) = (vec![bits], vec![1], 0, bits);
        for axis in (0..shape.len()).rev() {
            let last = lens.len() - 1;
            if lens[last] * strides[last] == stride {
                lens[last] *= shape[axis];
            } else if shape[axis] > 1 {
                lens.push(shape[axis]);
                strides.push(stride);
            }
            first += self.starts[axis] * stride;
            stride *= self.shape[axis];
        }
        if [first, lens[0]].iter().chain(&strides[1..]).any(|bits| bits % 8 != 0) {
            return Err(invalid(format!(
                "that would cut through bytes of its {bits}-bit elements"
            ))
            .advising("cut it between whole bytes, or along another axis"));
        }
        lens[0] /= 8;
        lens.reverse();
        let strides = strides.iter().rev().map(|stride| stride.div_ceil(8) as isize);
        self.bytes.clone().strided(first / 8, &lens, &Vec::from_iter(strides))
    }
}
