//! The inputs and outputs of a step, and copies of them.

use std::fmt;

use candle_core::{DType, Device, Result, Tensor, bail};

/// What a step takes or gives: a [`Tensor`], `()`, or an array, a `Vec` or a tuple of such values.
/// A tuple has two to four of them.
///
/// This trait is sealed: other crates cannot implement it.
pub trait Tensors: Nested {}

impl<T: Nested> Tensors for T {}

/// Public for the bound above, and out of other crates' reach.
pub trait Nested: Sized + Send + Sync + 'static {
    /// Lists the tensors in order, and the length of each `Vec`.
    fn list<'a>(&'a self, tensors: &mut Vec<&'a Tensor>, lengths: &mut Vec<usize>);

    /// The same structure, with each tensor replaced.
    fn map_tensors(&self, replace: fn(&Tensor) -> Result<Tensor>) -> Result<Self>;
}

impl Nested for Tensor {
    fn list<'a>(&'a self, tensors: &mut Vec<&'a Tensor>, _: &mut Vec<usize>) {
        tensors.push(self);
    }

    fn map_tensors(&self, replace: fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        replace(self)
    }
}

impl Nested for () {
    fn list<'a>(&'a self, _: &mut Vec<&'a Tensor>, _: &mut Vec<usize>) {}

    fn map_tensors(&self, _: fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(())
    }
}

impl<T: Nested> Nested for Vec<T> {
    fn list<'a>(&'a self, tensors: &mut Vec<&'a Tensor>, lengths: &mut Vec<usize>) {
        lengths.push(self.len());
        self.iter().for_each(|item| item.list(tensors, lengths));
    }

    fn map_tensors(&self, replace: fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        self.iter().map(|item| item.map_tensors(replace)).collect()
    }
}

impl<T: Nested, const N: usize> Nested for [T; N] {
    fn list<'a>(&'a self, tensors: &mut Vec<&'a Tensor>, lengths: &mut Vec<usize>) {
        self.iter().for_each(|item| item.list(tensors, lengths));
    }

    fn map_tensors(&self, replace: fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let items: Vec<T> =
            self.iter().map(|item| item.map_tensors(replace)).collect::<Result<_>>()?;
        Ok(items.try_into().unwrap_or_else(|_| unreachable!("there is one for each element")))
    }
}

macro_rules! tuple {
    ($($name:ident $index:tt),+) => {
        impl<$($name: Nested),+> Nested for ($($name,)+) {
            fn list<'a>(&'a self, tensors: &mut Vec<&'a Tensor>, lengths: &mut Vec<usize>) {
                $(self.$index.list(tensors, lengths);)+
            }

            fn map_tensors(&self, replace: fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
                Ok(($(self.$index.map_tensors(replace)?,)+))
            }
        }
    };
}

tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);

pub(crate) fn flatten(value: &impl Tensors) -> Vec<&Tensor> {
    let mut tensors = Vec::new();
    value.list(&mut tensors, &mut Vec::new());
    tensors
}

/// The structure, types and shapes of some tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) struct Signature {
    tensors: Vec<(DType, Vec<usize>)>,
    lengths: Vec<usize>,
}

impl Signature {
    #[cfg(any(feature = "cuda", test))]
    pub fn of(value: &impl Tensors) -> Self {
        let (mut tensors, mut lengths) = (Vec::new(), Vec::new());
        value.list(&mut tensors, &mut lengths);
        let tensors = tensors.iter().map(|tensor| (tensor.dtype(), tensor.dims().to_vec()));
        Self { tensors: tensors.collect(), lengths }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = self.tensors.iter().map(|(dtype, dims)| format!("{}{dims:?}", dtype.as_str()));
        write!(f, "({})", Vec::from_iter(each).join(", "))
    }
}

/// `role` is what the tensors are to the step, such as "input".
pub(crate) fn expect_on(device: &Device, role: &str, value: &impl Tensors) -> Result<()> {
    for (index, tensor) in flatten(value).into_iter().enumerate() {
        if !tensor.device().same_device(device) {
            bail!(
                "{role} {index} of the step is on {:?}, and the step runs on {device:?}; \
                 make the tensor on the step's device, or move it there with `to_device`",
                tensor.device()
            );
        }
    }
    Ok(())
}

/// A contiguous copy that shares nothing with `tensor`.
pub(crate) fn duplicate(tensor: &Tensor) -> Result<Tensor> {
    match tensor.elem_count() {
        0 => tensor.zeros_like(),
        _ => tensor.detach().force_contiguous(),
    }
}

/// Overwrites the contiguous `target` with `source`, which has its type and shape.
pub(crate) fn overwrite(target: &Tensor, source: &Tensor) -> Result<()> {
    // candle's kernel counts elements in 32 bits.
    const MOST: usize = 1 << 30;
    let len = source.elem_count();
    if len == 0 {
        return Ok(());
    }
    let (target, source) = (target.flatten_all()?, source.detach().contiguous()?.flatten_all()?);
    #[cfg(feature = "cuda")]
    if target.device().is_cuda() && matches!(target.dtype(), DType::I16 | DType::I32) {
        return target.inplace_op2(&source, &crate::cuda::CopyIntegers);
    }
    (0..len).step_by(MOST).try_for_each(|start| {
        target.slice_set(&source.narrow(0, start, MOST.min(len - start))?, 0, start)
    })
}
