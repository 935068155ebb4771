//! A key-value cache whose addresses never change and whose position is on the device.
//!
//! Once the queued work has run, `position` equals `len`, and every row from there on is zero.
//! Attention multiplies those rows by a weight of zero, which would not remove a NaN.

use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use candle_core::{DType, Device, Result, Shape, Tensor, bail, scalar::Scalar};

use crate::journal::{self, Mode};

/// The dimension that counts tokens.
const ROWS: usize = 2;

/// The keys and values of all layers of a decoder, for a step that is [replayed](crate::Graphed).
///
/// `narrow` and `slice_set` take a position from the host, which a graph would keep for ever, and
/// `cat` moves the cache. This cache has a fixed capacity, and keeps its position on the device.
/// The decoders of candle-transformers take their positions from the host, so they need these
/// changes too:
///
/// | An eager model has | A replayed one has |
/// |---|---|
/// | `index_pos += n` | [`let positions = cache.advance(n)?`](Self::advance) |
/// | `cos.narrow(0, index_pos, n)` | [`positions.select(&cos)`](Positions::select) |
/// | `Tensor::cat(&[&old_keys, &k], 2)`, or `slice_set` | [`positions.append(layer, &k, &v)`](Positions::append) |
/// | a causal mask for the prompt | [`positions.mask()`](Positions::mask) at every step |
///
/// Clones share one cache. It works in eager code too, which suits a prompt, since its length is
/// seldom seen again. It need not be declared as [state](crate::GraphedBuilder::state). Between
/// calls, [`reset`](Self::reset) starts a new sequence and [`truncate`](Self::truncate) goes back.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use cuda_graph_candle::KvCache;
/// # let device = Device::cuda_if_available(0)?;
/// let cache = KvCache::new(1, (1, 2, 4, 8), DType::F32, &device)?;
/// let new = Tensor::ones((1, 2, 3, 8), DType::F32, &device)?;
/// let positions = cache.advance(3)?;
/// let (keys, _values) = positions.append(0, &new, &new)?;
/// assert_eq!(keys.dims(), [1, 2, 4, 8]);
/// assert_eq!(positions.mask()?.to_vec2::<f32>()?[2], [0., 0., 0., f32::NEG_INFINITY]);
/// assert!(cache.advance(2).is_err());
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Limits
/// Attention reads the cache's whole capacity at each step, under the mask. All sequences of a
/// batch have the same position.
#[derive(Clone)]
pub struct KvCache(Arc<Inner>);

struct Inner {
    /// The keys and the values of each.
    layers: Vec<[Tensor; 2]>,
    /// Batch, heads, capacity and head size.
    dims: [usize; 4],
    len: AtomicUsize,
    /// How often it has been advanced outside a step.
    prompts: AtomicUsize,
    position: Tensor,
    /// The number of each row.
    rows: Tensor,
    /// What a mask adds to a row that is visible, and to one that is not.
    mask_values: Tensor,
}

impl KvCache {
    /// An empty cache. Each layer's keys and values have the `shape` (batch, key-value heads,
    /// capacity, head size), where the capacity is the most tokens that it can hold.
    ///
    /// # Errors
    /// For another rank, a dimension of zero, or a `dtype` that is no floating-point type.
    pub fn new(
        layers: usize,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let shape = shape.into();
        let Ok(dims) = <[usize; 4]>::try_from(shape.dims()) else {
            bail!("a KvCache has the shape (batch, heads, capacity, head size), not {shape:?}");
        };
        // candle's indexing kernels count elements in 32 bits.
        let elements = dims.iter().try_fold(1u32, |n, &dim| n.checked_mul(dim.try_into().ok()?));
        if elements.is_none_or(|elements| elements == 0) {
            bail!("a layer of a KvCache has from 1 to 2^32 - 1 elements, which {shape:?} has not");
        }
        if !matches!(dtype, DType::BF16 | DType::F16 | DType::F32 | DType::F64) {
            bail!("a KvCache holds bf16, f16, f32 or f64, not {}", dtype.as_str());
        }
        let zeros = || Tensor::zeros(&shape, dtype, device);
        let mask_values = Tensor::new(&[0., f32::NEG_INFINITY], &Device::Cpu)?.to_dtype(dtype)?;
        Ok(Self(Arc::new(Inner {
            layers: (0..layers).map(|_| Ok([zeros()?, zeros()?])).collect::<Result<_>>()?,
            dims,
            len: AtomicUsize::new(0),
            prompts: AtomicUsize::new(0),
            position: Tensor::zeros(1, DType::U32, device)?,
            rows: Tensor::arange(0, dims[ROWS] as u32, device)?,
            mask_values: mask_values.to_device(device)?,
        })))
    }

    /// The most tokens that it can hold.
    pub fn capacity(&self) -> usize {
        self.0.dims[ROWS]
    }

    /// How many tokens it holds, with those of the steps that are still queued. This does not wait
    /// for the device.
    ///
    /// A [`Graphed`](crate::Graphed) step that asks fails, since its graph would keep the first
    /// answer. It has [`Positions`] instead.
    pub fn len(&self) -> usize {
        journal::with(|journal| journal.has_read_length = true);
        self.0.len.load(Relaxed)
    }

    /// Whether its [length](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Takes the next `tokens` rows. Call it once in a step, and [append](Positions::append) to
    /// each layer.
    ///
    /// # Errors
    /// If they do not fit, or are none. A replay of the step gives that error too, and runs
    /// nothing.
    pub fn advance(&self, tokens: usize) -> Result<Positions<'_>> {
        let Inner { dims: [batch, heads, _, head_size], position, rows, .. } = &*self.0;
        let is_recording = journal::with(|journal| journal.mode) == Some(Mode::Recording);
        if tokens == 0 {
            bail!("cannot advance a KvCache by no tokens");
        } else if !is_recording {
            self.0.expect_room(tokens)?;
        }
        let indices = rows.narrow(0, 0, tokens)?.broadcast_add(position)?;
        let targets = indices.reshape((tokens, 1))?;
        let targets = targets.broadcast_as((*batch, *heads, tokens, *head_size))?.contiguous()?;
        position.slice_set(&position.affine(1., tokens as f64)?, 0, 0)?;

        if !is_recording {
            self.0.len.fetch_add(tokens, Relaxed);
        }
        let cache = Arc::downgrade(&self.0);
        let noted = journal::with(|journal| {
            match journal.advances.iter_mut().find(|advance| advance.cache.ptr_eq(&cache)) {
                Some(advance) => advance.tokens += tokens,
                None => journal.advances.push(Advance { cache, tokens }),
            }
        });
        if noted.is_none() {
            self.0.prompts.fetch_add(1, Relaxed);
        }
        Ok(Positions { cache: self, indices, targets })
    }

    /// Forgets all but the first `len` tokens. A shorter cache stays as it is.
    ///
    /// # Errors
    /// Within a [`Graphed`](crate::Graphed) step, whose graph would keep this length.
    pub fn truncate(&self, len: usize) -> Result<()> {
        if journal::is_open() {
            bail!("cannot truncate or reset a KvCache within a step; do it between calls of `run`");
        }
        self.0.truncate(len)
    }

    /// Forgets all tokens, as [`truncate`](Self::truncate) does.
    pub fn reset(&self) -> Result<()> {
        self.truncate(0)
    }
}

impl Inner {
    fn expect_room(&self, tokens: usize) -> Result<()> {
        let (len, capacity) = (self.len.load(Relaxed), self.dims[ROWS]);
        if tokens > capacity.saturating_sub(len) {
            bail!(
                "cannot go past the end of a KvCache: it holds {len} of {capacity} tokens, and the step adds \
                 {tokens}; make it with a larger capacity, or `truncate` or `reset` it"
            );
        }
        Ok(())
    }

    /// Views of the rows from `start` to the position, in each layer's keys and values.
    fn rows_from(&self, start: usize) -> impl Iterator<Item = Result<Tensor>> {
        let count = self.len.load(Relaxed).saturating_sub(start);
        let tensors = self.layers.iter().flatten().filter(move |_| count > 0);
        tensors.map(move |tensor| tensor.narrow(ROWS, start, count))
    }

    fn truncate(&self, len: usize) -> Result<()> {
        let len = len.min(self.len.load(Relaxed));
        self.rows_from(len).try_for_each(|rows| rows?.zero_set())?;
        self.position.const_set(Scalar::U32(len as u32))?;
        self.len.store(len, Relaxed);
        Ok(())
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner { layers, dims, len, .. } = &*self.0;
        write!(f, "KvCache({} layers of {dims:?}, {len:?} tokens)", layers.len())
    }
}

/// The rows of a [`KvCache`] that one step's tokens have, and the look-ups that depend on them.
#[derive(Debug)]
pub struct Positions<'a> {
    cache: &'a KvCache,
    indices: Tensor,
    /// For each element of a layer's new keys, its row.
    targets: Tensor,
}

impl Positions<'_> {
    /// The position of each token, as `u32`.
    pub fn indices(&self) -> &Tensor {
        &self.indices
    }

    /// Each token's row of a `table` with one for each position, such as the cosines of a rotary
    /// embedding.
    ///
    /// # Errors
    /// If the table has fewer rows than the cache.
    pub fn select(&self, table: &Tensor) -> Result<Tensor> {
        let (rows, capacity) = (table.dim(0)?, self.cache.capacity());
        if rows < capacity {
            bail!(
                "cannot look positions up in a table of {rows} rows: the KvCache has room for {capacity} \
                 tokens, and the table needs a row for each"
            );
        }
        table.index_select(&self.indices, 0)
    }

    /// The causal mask, of the shape (tokens, capacity) and the cache's type. Added to attention
    /// scores, it leaves those of a token's own and earlier rows, and makes the rest minus
    /// infinity.
    pub fn mask(&self) -> Result<Tensor> {
        let Inner { rows, mask_values, .. } = &*self.cache.0;
        let is_hidden = rows.unsqueeze(0)?.broadcast_gt(&self.indices.unsqueeze(1)?)?;
        mask_values.index_select(&is_hidden.flatten_all()?, 0)?.reshape(is_hidden.shape())
    }

    /// Writes the tokens' `keys` and `values`, of the shape (batch, heads, tokens, head size), to a
    /// layer. Returns all of that layer's keys and values, which are the cache's own tensors and
    /// not copies.
    ///
    /// # Errors
    /// If there is no such layer, or for another shape, type or device.
    pub fn append(&self, layer: usize, keys: &Tensor, values: &Tensor) -> Result<(Tensor, Tensor)> {
        let layers = &self.cache.0.layers;
        let Some([all_keys, all_values]) = layers.get(layer) else {
            bail!("cannot append to layer {layer} of a KvCache with {} layers", layers.len());
        };
        let (shape, dtype, device) = (self.targets.shape(), all_keys.dtype(), all_keys.device());
        for (name, new) in [("keys", keys), ("values", values)] {
            if new.shape() != shape || new.dtype() != dtype || !new.device().same_device(device) {
                bail!(
                    "cannot append {name} of {:?} {:?} on {:?} to a KvCache: this step takes {dtype:?} \
                     {shape:?} on {device:?}, which is (batch, heads, tokens, head size)",
                    new.dtype(),
                    new.shape(),
                    new.device()
                );
            }
        }
        all_keys.scatter_set(&self.targets, &keys.contiguous()?, ROWS)?;
        all_values.scatter_set(&self.targets, &values.contiguous()?, ROWS)?;
        Ok((all_keys.clone(), all_values.clone()))
    }
}

/// The tokens that a step adds to a cache. It does not keep the cache alive, so that a model can
/// replace its own.
#[derive(Clone)]
pub(crate) struct Advance {
    cache: Weak<Inner>,
    tokens: usize,
}

impl PartialEq for Advance {
    fn eq(&self, other: &Self) -> bool {
        self.cache.ptr_eq(&other.cache) && self.tokens == other.tokens
    }
}

impl Advance {
    pub fn is_on(&self, device: &Device) -> bool {
        self.cache.upgrade().is_none_or(|cache| cache.position.device().same_device(device))
    }

    /// Takes the tokens out again.
    pub fn undo(&self) -> Result<()> {
        let Some(cache) = self.cache.upgrade() else { return Ok(()) };
        cache.truncate(cache.len.load(Relaxed).saturating_sub(self.tokens))
    }

    /// The position, and the rows that the step has just written.
    #[cfg(any(feature = "cuda", test))]
    pub fn written(&self) -> Result<Vec<Tensor>> {
        let Some(cache) = self.cache.upgrade() else { return Ok(Vec::new()) };
        let rows = cache.rows_from(cache.len.load(Relaxed).saturating_sub(self.tokens));
        [Ok(cache.position.clone())].into_iter().chain(rows).collect()
    }

    /// How often eager code has advanced these caches.
    #[cfg(feature = "cuda")]
    pub fn prompts(advances: &[Self]) -> usize {
        let caches = advances.iter().filter_map(|advance| advance.cache.upgrade());
        caches.map(|cache| cache.prompts.load(Relaxed)).sum()
    }

    /// Does the host's part of `advances` around a `launch` that does the device's.
    #[cfg(feature = "cuda")]
    pub fn replay(advances: &[Self], launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let each = || advances.iter().filter_map(|it| Some((it.cache.upgrade()?, it.tokens)));
        each().try_for_each(|(cache, tokens)| cache.expect_room(tokens))?;
        launch()?;
        each().for_each(|(cache, tokens)| _ = cache.len.fetch_add(tokens, Relaxed));
        Ok(())
    }
}
