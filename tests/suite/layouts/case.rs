//! One random copy: how to run it, and what a plain loop makes of it.

use std::ops::Range;

use cuda_graph::{
    AnyBuffer, Completion, DeviceBuffer, Graph, PinnedBuffer, Result, Transfer,
    transfer::{
        Batch, Dynamic, ElementType, F8Overflow, IntoView, MAX_RANK, Order, Place, View, Writable,
        convert, copy, copy_linear, hand_over, pin_scope, safetensors::TensorFile, view,
    },
};
use cuda_suite::{Outcome, Rig, TempFile, converted, random_bytes};
use fastrand::Rng;

#[derive(Clone, Debug)]
pub struct Side {
    pub element: ElementType,
    /// Bytes before the elements, which misalign them.
    pub skip: usize,
    /// The elements that there is room for, and the one whose indices are 0.
    room: usize,
    first: usize,
    strides: Vec<isize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Site {
    Device,
    Pinned,
    /// A `Vec` that is pinned in place.
    Registered,
    Borrowed,
    /// A slice that is pinned for a scope.
    Scoped,
    Taken,
    File,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Blocking,
    Stream,
    Batch,
    Node,
    Captured,
}

/// The part of a copy by linear index.
#[derive(Clone, Debug)]
pub struct Run {
    /// The destination's.
    shape: Vec<usize>,
    range: Range<usize>,
    start: usize,
    order: Order,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub shape: Vec<usize>,
    pub sides: [Side; 2],
    pub overflow: F8Overflow,
    pub way: Way,
    pub run: Option<Run>,
}

pub fn pick<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

impl Side {
    pub fn new(element: ElementType, skip: usize, shape: &[usize], strides: Vec<isize>) -> Self {
        let reach = |sign: isize| -> usize {
            let steps = shape.iter().zip(&strides).filter(|(_, stride)| stride.signum() == sign);
            steps.map(|(len, stride)| len.saturating_sub(1) * stride.unsigned_abs()).sum()
        };
        Self { element, skip, room: reach(-1) + reach(1) + 3, first: reach(-1), strides }
    }

    fn random(rng: &mut Rng, element: ElementType, shape: &[usize], may_repeat: bool) -> Self {
        let (mut order, is_plain) = (Vec::from_iter((0..shape.len()).rev()), rng.usize(..3) == 0);
        if !is_plain && rng.bool() {
            rng.shuffle(&mut order);
        }
        let (mut strides, mut span, mut gaps) =
            (vec![0; shape.len()], 1, if is_plain { 0 } else { 2 });
        for axis in order {
            if !is_plain && may_repeat && rng.usize(..8) == 0 {
                strides[axis] = pick(rng, &[0, 0, 1]);
                continue;
            }
            if gaps > 0 && rng.usize(..3) == 0 {
                (span, gaps) = (pick(rng, &[span + 1, span + 4, 2 * span]), gaps - 1);
            }
            strides[axis] = if !is_plain && rng.usize(..4) == 0 { -span } else { span };
            span *= shape[axis].max(1) as isize;
        }
        Self::new(element, pick(rng, &[0, 0, 0, 16, element.size(), 1]), shape, strides)
    }

    pub fn bytes(&self) -> usize {
        self.skip + self.room * self.element.size()
    }

    pub fn of<V: IntoView<Element = u8>>(
        &self,
        bytes: V,
        shape: &[usize],
    ) -> Result<View<Dynamic, V::Place>> {
        let all = view(bytes)?
            .slice(0, self.skip..self.bytes())?
            .reinterpret(self.element, &[self.room])?;
        all.strided(self.first, shape, &self.strides)
    }

    /// Where each element starts, in row-major order.
    fn offsets(&self, shape: &[usize]) -> Vec<usize> {
        let indices = shape.iter().zip(&self.strides).fold(
            vec![self.first as isize],
            |all, (&len, stride)| {
                all.iter()
                    .flat_map(|start| (0..len as isize).map(move |n| start + n * stride))
                    .collect()
            },
        );
        indices.iter().map(|&index| self.skip + index as usize * self.element.size()).collect()
    }
}

pub fn buffer(t: &Rig, site: Site, bytes: &[u8]) -> Result<AnyBuffer<u8>> {
    Ok(match site {
        Site::Device => DeviceBuffer::from_slice(&t.context, bytes)?.into(),
        Site::Pinned => PinnedBuffer::from_slice(&t.context, bytes)?.into(),
        _ => PinnedBuffer::pin(&t.context, &mut bytes.to_vec())?.into(),
    })
}

pub fn contents(t: &Rig, buffer: &AnyBuffer<u8>) -> Result<Vec<u8>> {
    let copy = DeviceBuffer::zeroed(&t.context, buffer.len())?;
    t.stream.submit(Transfer::new(buffer, &copy)?)?;
    copy.to_vec()
}

/// What a copy returns.
trait Returned {
    fn into_vec(self) -> Result<Option<Vec<u8>>>;
}

impl Returned for () {
    fn into_vec(self) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

impl Returned for Completion<Vec<u8>> {
    fn into_vec(self) -> Result<Option<Vec<u8>>> {
        self.wait().map(Some)
    }
}

/// It has about `len` elements.
fn random_shape(rng: &mut Rng, len: usize) -> Vec<usize> {
    if rng.usize(..10) == 0 {
        let mut shape = vec![1; rng.usize(9..=MAX_RANK)];
        shape.iter_mut().take(len.ilog2() as usize).for_each(|len| *len = 2);
        rng.shuffle(&mut shape);
        return shape;
    }
    let (rank, mut left) = (rng.usize(..=8), len);
    let mut shape = Vec::from_iter((0..rank).map(|axis| {
        let share =
            (left as f64).powf(1.0 / (rank - axis).min(pick(rng, &[2, 3, 8])) as f64) as usize;
        let len = rng.usize(share.div_ceil(2)..=share.max(1)).max(1);
        let len = if rng.bool() { len.next_multiple_of(4).min(left.max(1)) } else { len };
        left /= len;
        len
    }));
    rng.shuffle(&mut shape);
    if rank > 0 && rng.usize(..30) == 0 {
        shape[rng.usize(..rank)] = 0;
    }
    shape
}

impl Case {
    /// A large one takes several chunks of the ring.
    pub fn random(rng: &mut Rng, way: Way, len: usize) -> Self {
        let shape = random_shape(rng, len);
        let from = pick(rng, ElementType::ALL);
        let to = if rng.bool() { from } else { pick(rng, ElementType::ALL) };
        let sides = [Side::random(rng, from, &shape, true), Side::random(rng, to, &shape, false)];
        Self {
            shape,
            sides,
            overflow: pick(rng, &[F8Overflow::Saturate, F8Overflow::NonFinite]),
            way,
            run: None,
        }
    }

    /// The same with a destination of another shape, and a run of elements that fits both.
    pub fn by_linear_index(mut self, rng: &mut Rng, len: usize) -> Self {
        let shape = random_shape(rng, len);
        self.sides[1] = Side::random(rng, self.sides[1].element, &shape, false);
        let [from, to] = [&self.shape, &shape].map(|shape| shape.iter().product::<usize>());
        let count = if rng.usize(..4) == 0 { from.min(to) } else { rng.usize(..=from.min(to)) };
        let (first, start) = (rng.usize(..=from - count), rng.usize(..=to - count));
        let order = pick(rng, &[Order::RowMajor, Order::ColumnMajor]);
        Self { run: Some(Run { shape, range: first..first + count, start, order }), ..self }
    }

    fn shapes(&self) -> [&[usize]; 2] {
        [&self.shape, self.run.as_ref().map_or(&self.shape, |run| &run.shape)]
    }

    /// Where the elements start that are read, and those that are written, in the same order.
    pub fn offsets(&self) -> [Vec<usize>; 2] {
        [0, 1].map(|index| {
            let (mut side, mut shape) = (self.sides[index].clone(), self.shapes()[index].to_vec());
            let Some(run) = &self.run else { return side.offsets(&shape) };
            if run.order == Order::ColumnMajor {
                side.strides.reverse();
                shape.reverse();
            }
            side.offsets(&shape)[[run.range.start, run.start][index]..][..run.range.len()].to_vec()
        })
    }

    pub fn expected(&self, source: &[u8], before: &[u8]) -> Vec<u8> {
        let ([from, to], mut after) = (&self.sides, before.to_vec());
        let [read, written] = self.offsets();
        for (read, written) in read.into_iter().zip(written) {
            let mut bits = [0; 8];
            bits[..from.element.size()].copy_from_slice(&source[read..read + from.element.size()]);
            if from.element != to.element {
                bits = converted(u64::from_le_bytes(bits), from.element, to.element, self.overflow)
                    .to_le_bytes();
            }
            after[written..written + to.element.size()].copy_from_slice(&bits[..to.element.size()]);
        }
        after
    }

    /// Returns the `Vec` that was handed back, if any.
    fn run<S: Place, D: Writable>(
        &self,
        t: &Rig,
        from: View<Dynamic, S>,
        to: View<Dynamic, D>,
    ) -> Result<Option<Vec<u8>>>
    where
        D::Outcome<S::Outcome<()>>: Returned,
    {
        let from = convert(from).overflow(self.overflow);
        if let Some(Run { range, start, order, .. }) = self.run.clone() {
            let copy = |stream: Option<&_>| copy_linear(from, range, to, start, order, stream);
            match self.way {
                Way::Captured => {
                    let (graph, ()) = Graph::capture(&t.context, |c| Ok(copy(Some(c.stream()))?))?;
                    graph.instantiate()?.launch(&t.stream)?;
                }
                way => copy((way == Way::Stream).then_some(&t.stream))?,
            }
            return Ok(None);
        }
        match self.way {
            Way::Blocking => return copy(from, to, None)?.into_vec(),
            Way::Stream => return copy(from, to, Some(&t.stream))?.into_vec(),
            Way::Batch => {
                let mut batch = Batch::new();
                batch.add(from, to)?;
                batch.run(Some(&t.stream))?;
            }
            Way::Node | Way::Captured => {
                let (graph, _) =
                    Graph::capture(&t.context, |c| Ok(copy(from, to, Some(c.stream()))?))?;
                graph.instantiate()?.launch(&t.stream)?;
            }
        }
        Ok(None)
    }

    pub fn between_buffers(&self, t: &Rig, from: &AnyBuffer<u8>, to: &AnyBuffer<u8>) -> Result<()> {
        let (from, to) =
            (self.sides[0].of(from, &self.shape)?, self.sides[1].of(to, self.shapes()[1])?);
        match self.way {
            Way::Node => t
                .exec_of(Transfer::new(convert(from).overflow(self.overflow), to)?)?
                .0
                .launch(&t.stream),
            _ => self.run(t, from, to).map(drop),
        }
    }

    pub fn check(&self, t: &Rig, rng: &mut Rng, sites: [Site; 2]) -> Outcome {
        let ([from, to], [source_shape, shape]) = (&self.sides, self.shapes());
        let (mut source, mut bytes) =
            (random_bytes(rng, from.bytes()), random_bytes(rng, to.bytes()));
        let expected = self.expected(&source, &bytes);
        macro_rules! to_destination {
            ($source:expr) => {{
                let source = from.of($source, source_shape)?;
                match sites[1] {
                    Site::Borrowed => drop(self.run(t, source, to.of(&mut bytes, shape)?)?),
                    Site::Taken => {
                        let returned =
                            self.run(t, source, to.of(hand_over(&mut bytes)?, shape)?)?;
                        returned.into_iter().for_each(|vec| bytes = vec);
                    }
                    Site::Scoped => pin_scope(&t.context, |scope| {
                        Ok(self.run(t, source, to.of(scope.pin(&mut bytes)?, shape)?).map(drop)?)
                    })?,
                    site => {
                        let buffer = buffer(t, site, &bytes)?;
                        self.run(t, source, to.of(&buffer, shape)?)?;
                        bytes = contents(t, &buffer)?;
                    }
                }
            }};
        }
        match sites {
            [Site::Borrowed, _] => to_destination!(&source),
            [Site::Taken, _] => to_destination!(hand_over(&mut source)?),
            [Site::Scoped, _] => pin_scope(&t.context, |scope| {
                to_destination!(scope.pin(&source)?);
                Ok(())
            })?,
            [Site::File, _] => {
                let file = TempFile::with_tensors(&[("all", "U8", &[source.len()], &source)]);
                to_destination!(TensorFile::open(&file)?.tensor("all")?.bytes())
            }
            [site, Site::Borrowed | Site::Scoped | Site::Taken] => {
                to_destination!(&buffer(t, site, &source)?)
            }
            _ => {
                let destination = buffer(t, sites[1], &bytes)?;
                self.between_buffers(t, &buffer(t, sites[0], &source)?, &destination)?;
                bytes = contents(t, &destination)?;
            }
        }
        assert!(bytes == expected, "{sites:?} {self:?}");
        Ok(())
    }
}
