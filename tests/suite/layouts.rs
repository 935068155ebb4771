//! Seeded random copies against a plain loop: every layout, pair of places and way of running.

use cuda_graph::{
    AnyBuffer, Completion, DeviceBuffer, ErrorKind, Graph, PinnedBuffer, Result, Transfer,
    transfer::{
        Batch, Dynamic, ElementType, F8Overflow, IntoView, Place, View, Writable, convert, copy,
        hand_over, safetensors::TensorFile, view,
    },
};
use cuda_suite::{Outcome, Rig, TempFile, converted, refused, run};
use fastrand::Rng;

#[derive(Clone, Debug)]
struct Side {
    element: ElementType,
    /// Bytes before the elements, which misalign them.
    skip: usize,
    /// The elements that there is room for, and the one whose indices are 0.
    room: usize,
    first: usize,
    strides: Vec<isize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Site {
    Device,
    Pinned,
    /// A `Vec` that is pinned in place.
    Registered,
    Borrowed,
    Taken,
    File,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Blocking,
    Stream,
    Batch,
    Node,
    Captured,
}

#[derive(Clone, Debug)]
struct Case {
    shape: Vec<usize>,
    sides: [Side; 2],
    overflow: F8Overflow,
    way: Way,
}

fn pick<T: Copy>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())]
}

impl Side {
    fn new(element: ElementType, skip: usize, shape: &[usize], strides: Vec<isize>) -> Self {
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

    fn bytes(&self) -> usize {
        self.skip + self.room * self.element.size()
    }

    fn of<V: IntoView<Element = u8>>(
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

fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

fn buffer(t: &Rig, site: Site, bytes: &[u8]) -> Result<AnyBuffer<u8>> {
    Ok(match site {
        Site::Device => DeviceBuffer::from_slice(&t.context, bytes)?.into(),
        Site::Pinned => PinnedBuffer::from_slice(&t.context, bytes)?.into(),
        _ => PinnedBuffer::pin(&t.context, &mut bytes.to_vec())?.into(),
    })
}

fn contents(t: &Rig, buffer: &AnyBuffer<u8>) -> Result<Vec<u8>> {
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

impl Case {
    /// A large one takes several chunks of the ring.
    fn random(rng: &mut Rng, way: Way, len: usize) -> Self {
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
        let from = pick(rng, ElementType::ALL);
        let to = if rng.bool() { from } else { pick(rng, ElementType::ALL) };
        let sides = [Side::random(rng, from, &shape, true), Side::random(rng, to, &shape, false)];
        Self {
            shape,
            sides,
            overflow: pick(rng, &[F8Overflow::Saturate, F8Overflow::NonFinite]),
            way,
        }
    }

    fn expected(&self, source: &[u8], before: &[u8]) -> Vec<u8> {
        let ([from, to], mut after) = (&self.sides, before.to_vec());
        for (read, written) in from.offsets(&self.shape).into_iter().zip(to.offsets(&self.shape)) {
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

    fn between_buffers(&self, t: &Rig, from: &AnyBuffer<u8>, to: &AnyBuffer<u8>) -> Result<()> {
        let (from, to) = (self.sides[0].of(from, &self.shape)?, self.sides[1].of(to, &self.shape)?);
        match self.way {
            Way::Node => t
                .exec_of(Transfer::new(convert(from).overflow(self.overflow), to)?)?
                .0
                .launch(&t.stream),
            _ => self.run(t, from, to).map(drop),
        }
    }

    fn check(&self, t: &Rig, rng: &mut Rng, sites: [Site; 2]) -> Outcome {
        let ([from, to], shape) = (&self.sides, &self.shape[..]);
        let (mut source, mut bytes) =
            (random_bytes(rng, from.bytes()), random_bytes(rng, to.bytes()));
        let expected = self.expected(&source, &bytes);
        macro_rules! to_destination {
            ($source:expr) => {{
                let source = from.of($source, shape)?;
                match sites[1] {
                    Site::Borrowed => drop(self.run(t, source, to.of(&mut bytes, shape)?)?),
                    Site::Taken => {
                        let returned =
                            self.run(t, source, to.of(hand_over(&mut bytes)?, shape)?)?;
                        bytes = returned.unwrap_or(bytes);
                    }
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
            [Site::File, _] => {
                let file = TempFile::with_tensors(&[("all", "U8", &[source.len()], &source)]);
                to_destination!(TensorFile::open(&file)?.tensor("all")?.bytes())
            }
            [site, Site::Borrowed | Site::Taken] => to_destination!(&buffer(t, site, &source)?),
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

/// Runs `rounds` cases of about `len` elements for each pair of places, in each way that they allow.
fn check_every_route(seed: u64, rounds: usize, len: usize) {
    use Site::*;
    run(|t| {
        let mut rng = Rng::with_seed(seed);
        for from in [Device, Pinned, Borrowed, Taken, File] {
            for to in [Device, Pinned, Borrowed, Taken] {
                let ways = match (from, to) {
                    (Device | Pinned, Device | Pinned) => 5,
                    (Borrowed | File, Device | Pinned) => 4,
                    _ => 3,
                };
                let ways =
                    &[Way::Blocking, Way::Stream, Way::Batch, Way::Captured, Way::Node][..ways];
                for &way in ways.iter().cycle().take(rounds * ways.len()) {
                    let sites = [from, to].map(|site| {
                        if site == Pinned && rng.usize(..4) == 0 { Registered } else { site }
                    });
                    Case::random(&mut rng, way, len).check(t, &mut rng, sites)?;
                }
            }
        }
        Ok(())
    });
}

#[test]
fn small_copies_match_a_plain_loop_on_every_route() {
    check_every_route(1, 12, 300);
}

#[test]
fn copies_of_several_tiles_match_a_plain_loop_on_every_route() {
    check_every_route(2, 4, 20_000);
}

#[test]
fn copies_of_several_chunks_match_a_plain_loop_on_every_route() {
    check_every_route(3, 1, 600_000);
}

#[test]
fn an_overlapping_copy_reads_its_source_first_and_is_refused_in_a_graph() {
    run(|t| {
        let (mut rng, mut counts) = (Rng::with_seed(4), [0; 2]);
        for _ in 0..400 {
            let way =
                pick(&mut rng, &[Way::Blocking, Way::Stream, Way::Batch, Way::Node, Way::Captured]);
            let len = pick(&mut rng, &[4, 40, 4000]);
            let mut case = Case::random(&mut rng, way, len);
            case.sides[rng.usize(..2)].skip += rng.usize(..len * 4);
            let before = random_bytes(&mut rng, case.sides[0].bytes().max(case.sides[1].bytes()));
            let both = buffer(t, pick(&mut rng, &[Site::Device, Site::Pinned]), &before)?;

            let mut is_read = vec![false; before.len()];
            let [read, written] = case.sides.each_ref().map(|side| {
                side.offsets(&case.shape).into_iter().flat_map(|at| at..at + side.element.size())
            });
            read.for_each(|byte| is_read[byte] = true);
            let overlaps = { written }.any(|byte| is_read[byte]);
            counts[usize::from(overlaps)] += 1;

            let outcome = case.between_buffers(t, &both, &both);
            if overlaps && !matches!(way, Way::Blocking | Way::Stream) {
                refused(outcome, ErrorKind::InvalidArgument, &["overlap"]);
                assert!(contents(t, &both)? == before, "{case:?}");
            } else {
                outcome?;
                assert!(contents(t, &both)? == case.expected(&before, &before), "{case:?}");
            }
        }
        assert!(counts.iter().all(|&count| count > 50), "{counts:?}");
        Ok(())
    });
}

/// Each kernel by name, in shapes that leave tiles and groups unfilled.
pub(crate) fn check_kernels(t: &Rig) -> Outcome {
    use ElementType::*;
    let mut rng = Rng::with_seed(5);
    for (kernel, [from, to], shape, strides) in [
        ("move", [F32; 2], [3, 50, 8], [[1000, -16, 1], [400, 8, 1]]),
        ("move", [U8; 2], [3, 50, 7], [[1000, 16, 2], [400, 8, 1]]),
        ("transpose", [F32; 2], [2, 70, 130], [[9100, 1, 70], [9100, 130, 1]]),
        ("transpose", [U8; 2], [1, 3, 5000], [[0, 1, 3], [0, 5000, 1]]),
        ("transpose", [F16; 2], [1, 5000, 3], [[0, -1, 5000], [0, 3, 1]]),
        ("transpose_wide", [F64; 2], [2, 65, 63], [[5000, 1, 65], [5000, 63, 1]]),
        ("convert_groups", [F32, BF16], [1, 1, 9003], [[0, 0, 1]; 2]),
        ("convert_groups", [BF16, F8E4M3], [3, 100, 12], [[2000, 16, 1], [1200, 12, 1]]),
        ("convert_elements", [F64, I16], [3, 50, 7], [[1000, 16, 2], [400, 8, 1]]),
        ("convert_tiles", [F32, F16], [2, 70, 130], [[9100, 1, 70], [9100, 130, 1]]),
    ] {
        let sides = [(from, strides[0]), (to, strides[1])]
            .map(|(element, strides)| Side::new(element, 0, &shape, strides.into()));
        let case =
            Case { shape: shape.into(), sides, overflow: F8Overflow::Saturate, way: Way::Node };
        let [source, destination] = case
            .sides
            .each_ref()
            .map(|side| View::<Dynamic, _>::zeroed(&t.context, U8, &[side.bytes()]));
        let (source, destination): (View<_, cuda_graph::handles::DeviceMemory>, _) =
            (source?, destination?);
        let source = case.sides[0].of(source.typed()?, &shape)?;
        let (graph, node) = t.graph_of(Transfer::new(
            convert(source),
            case.sides[1].of(destination.typed()?, &shape)?,
        )?)?;
        let printed = graph.params(&node)?.to_string();
        assert!(
            printed.starts_with(&format!("kernel cuda_graph_{kernel},")),
            "{printed}: {case:?}"
        );
        for sites in [[Site::Device; 2], [Site::Pinned, Site::Device], [Site::Device, Site::Pinned]]
        {
            case.check(t, &mut rng, sites)?;
        }
    }
    Ok(())
}
