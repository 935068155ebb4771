//! Narrows a model to some of its tensors, or to slices of them. Nothing here reads a file.

use std::ops::Range;

use cuda_handles::Result;

use super::{Tensor, TensorFile};
use crate::base::error::invalid;

impl TensorFile {
    /// Only the tensors that `keep` accepts. A [load](Self::load) of them reads no others.
    ///
    /// ```
    #[doc = example_model!()]
    /// let layers = TensorFile::open(path)?.filter(|tensor| tensor.name().starts_with("layers."));
    /// assert!(!layers.load(&context)?.contains_key("embedding"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use = "this leaves the original as it is"]
    pub fn filter(&self, mut keep: impl FnMut(&Tensor) -> bool) -> Self {
        let tensors = self.tensors.iter().filter(|tensor| keep(tensor)).cloned().collect();
        Self { tensors, metadata: self.metadata.clone(), paths: self.paths.clone() }
    }

    /// The share of `rank` among `ranks`, for tensor parallelism. Each tensor is cut into equal parts along
    /// the axis that `axis_of` gives for it, and stays whole if that gives `None`. For unequal parts, use
    /// [`slice`](Self::slice).
    ///
    /// ```
    #[doc = example_model!()]
    /// let (rank, ranks) = (1, 2);
    /// let share = TensorFile::open(path)?.split(rank, ranks, |tensor| match tensor.name() {
    ///     name if name.ends_with("up_proj") => Some(0),
    ///     name if name.ends_with("down_proj") => Some(1),
    ///     _ => None,
    /// })?;
    /// let weights = share.load(&context)?;
    /// assert_eq!(weights["layers.0.down_proj"].shape(), [2, 2]); // of [2, 4]
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`slice`](Self::slice), and if `rank` is not below `ranks`, or `ranks` does not divide an axis.
    pub fn split(
        &self,
        rank: usize,
        ranks: usize,
        mut axis_of: impl FnMut(&Tensor) -> Option<usize>,
    ) -> Result<Self> {
        if rank >= ranks {
            return Err(invalid(format!("there is no rank {rank} among {ranks}"))
                .advising("count ranks from 0")
                .reporting("split a model"));
        }
        self.narrowed(|tensor| {
            let Some(axis) = axis_of(tensor) else { return Ok(()) };
            let len = tensor.len_of(axis)?;
            if len % ranks != 0 {
                let cause =
                    format!("axis {axis} of {:?} has no {ranks} equal parts", tensor.shape());
                return Err(invalid(cause).advising("give each rank its own range with `slice`"));
            }
            tensor.narrow(axis, len / ranks * rank..len / ranks * (rank + 1))
        })
    }

    /// Cuts each tensor to the axis and the range along it that `range_of` gives, and leaves it whole if
    /// that gives `None`. Tensors of packed types can be cut too.
    ///
    /// A [load](Self::load) reads only those slices. Where the pieces of one lie at most 8 KiB apart, as
    /// the columns of short rows do, it reads the gaps too, because that is quicker than skipping them.
    /// They never reach the device.
    ///
    /// ```
    #[doc = example_model!()]
    /// let model = TensorFile::open(path)?;
    /// let short = model.slice(|tensor| (tensor.name() == "embedding").then_some((0, 0..3)))?;
    /// assert_eq!(short.tensor("embedding")?.shape(), [3, 2]); // of [4, 2]
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If a tensor lacks that axis or range, the cut would go through a byte of packed elements, or the
    /// size of its type's elements is not known.
    pub fn slice(
        &self,
        mut range_of: impl FnMut(&Tensor) -> Option<(usize, Range<usize>)>,
    ) -> Result<Self> {
        self.narrowed(|tensor| {
            range_of(tensor).map_or(Ok(()), |(axis, range)| tensor.narrow(axis, range))
        })
    }

    fn narrowed(&self, mut narrow: impl FnMut(&mut Tensor) -> Result<()>) -> Result<Self> {
        let mut all = self.clone();
        for tensor in &mut all.tensors {
            narrow(tensor)
                .map_err(|e| e.reporting(format_args!("slice tensor `{}`", tensor.name())))?;
        }
        Ok(all)
    }
}
