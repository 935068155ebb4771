//! Sets of bytes that repeat at strides or are listed, and whether two of them meet.

use std::{cmp::Reverse, fmt, ops::Range, sync::Arc};

use crate::base::error::{Error, ErrorKind, Result};

/// How many guesses a search makes before it takes two footprints to overlap.
const GUESSES: usize = 100_000;

/// The bytes of an allocation that a strided view covers: one run, repeated along any number of
/// axes. Or those that many blocks cover.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Footprint {
    span: (usize, usize),
    run: usize,
    /// The longest stride first. Each has a count of 2 or more.
    repeats: Vec<Repeat>,
    /// If there are any, it has only these parts of its one run. They are in order, and apart.
    blocks: Option<Arc<Vec<(usize, usize)>>>,
}

/// One axis of a [`Footprint`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Repeat {
    /// How many copies there are.
    pub count: usize,
    /// The bytes from the start of one to that of the next.
    pub stride: usize,
}

/// Any multiple of `stride` up to `most` times that.
#[derive(Clone, Copy)]
struct Term {
    stride: u128,
    most: u128,
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Whether one value of each term can add up to between `target - slack` and `target`. The terms
/// come with the longest stride first, so in a nested layout each has one or two values to try.
fn can_reach(terms: &[Term], target: u128, slack: u128, guesses: &mut usize) -> bool {
    let Some((&Term { stride, most }, rest)) = terms.split_first() else { return target <= slack };
    // The longer strides give only multiples of their common divisor, and the rest must make up for
    // that.
    let all = slack + terms.iter().map(|term| term.stride * term.most).sum::<u128>();
    let (mut divisor, mut left) = (0, all);
    for term in terms {
        (divisor, left) = (gcd(divisor, term.stride), left - term.stride * term.most);
        if target % divisor > left {
            return false;
        }
    }
    let room = all - stride * most;
    (target.saturating_sub(room).div_ceil(stride)..=most.min(target / stride)).any(|times| {
        *guesses = guesses.saturating_sub(1);
        *guesses == 0 || can_reach(rest, target - times * stride, slack, guesses)
    })
}

impl Footprint {
    /// The `run` bytes at `start`, and their copies.
    ///
    /// # Errors
    /// If the end of the last copy overflows.
    pub fn new(
        start: usize,
        run: usize,
        repeats: impl IntoIterator<Item = Repeat>,
    ) -> Result<Self> {
        let mut repeats: Vec<_> = repeats.into_iter().filter(|repeat| repeat.count != 1).collect();
        if run == 0 || repeats.iter().any(|repeat| repeat.count == 0) {
            return Ok((start..start).into());
        }
        repeats.sort_unstable_by_key(|repeat| Reverse(repeat.stride));
        let reach = |end: usize, r: &Repeat| end.checked_add((r.count - 1).checked_mul(r.stride)?);
        let end = start.checked_add(run).and_then(|end| repeats.iter().try_fold(end, reach));
        let end = end.ok_or_else(|| {
            let cause = format!("{run} bytes at {start}, repeated as {repeats:?}, overflow");
            Error::new(ErrorKind::InvalidArgument, cause)
        })?;
        let mut run = run;
        while let Some(adjacent) = repeats.pop_if(|repeat| repeat.stride == run) {
            run *= adjacent.count;
        }
        Ok(Self { span: (start, end), run, repeats, blocks: None })
    }

    /// The bytes of these ranges, in any order.
    pub fn of_blocks(blocks: impl IntoIterator<Item = Range<usize>>) -> Self {
        let filled = blocks.into_iter().filter(|block| !block.is_empty());
        let mut blocks = Vec::from_iter(filled.map(|block| (block.start, block.end)));
        blocks.sort_unstable();
        blocks.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1;
            kept.1 = if touches { kept.1.max(next.1) } else { kept.1 };
            touches
        });
        let span = blocks.first().zip(blocks.last()).map_or(0..0, |(first, last)| first.0..last.1);
        Self { blocks: (blocks.len() > 1).then(|| Arc::new(blocks)), ..span.into() }
    }

    /// From the first byte to the last.
    pub fn span(&self) -> Range<usize> {
        self.span.0..self.span.1
    }

    /// The longest stride, and where within that each of its copies lies, if they are shorter than
    /// it.
    pub(crate) fn phase(&self) -> Option<(usize, Range<usize>)> {
        let &Repeat { count, stride } = self.repeats.first()?;
        let len = self.span().len() - (count - 1) * stride;
        let fits = len < stride && stride <= usize::MAX / 4;
        fits.then(|| (stride, self.span.0 % stride..self.span.0 % stride + len))
    }

    /// Whether it certainly has every byte of `other`.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        let is_solid = self.repeats.is_empty() && self.blocks.is_none();
        self == other || is_solid && self.span.0 <= other.span.0 && other.span.1 <= self.span.1
    }

    /// Whether the two have a byte in common. In general that is a knapsack problem, so the search
    /// gives up after 100,000 guesses and answers yes. Parts of one array take a few.
    pub fn overlaps(&self, other: &Self) -> bool {
        if self.span.0.max(other.span.0) >= self.span.1.min(other.span.1) {
            return false;
        }
        for (listed, other) in [(self, other), (other, self)] {
            if let Some(blocks) = &listed.blocks {
                let later = &blocks[blocks.partition_point(|block| block.1 <= other.span.0)..];
                let mut near = later.iter().take_while(|block| block.0 < other.span.1);
                return near.any(|&(start, end)| other.overlaps(&(start..end).into()));
            }
        }
        // A byte is in both if its distances from this start and from the other's last byte add up.
        let repeats = self.repeats.iter().chain(&other.repeats).filter(|r| r.stride > 0);
        let mut terms: Vec<_> =
            repeats.map(|r| Term { stride: r.stride as u128, most: r.count as u128 - 1 }).collect();
        terms.sort_unstable_by_key(|term| Reverse(term.stride));
        terms.dedup_by(|next, kept| {
            let is_same = next.stride == kept.stride;
            kept.most += if is_same { next.most } else { 0 };
            is_same
        });
        let slack = self.run as u128 + other.run as u128 - 2;
        can_reach(&terms, (other.span.1 - 1 - self.span.0) as u128, slack, &mut { GUESSES })
    }

    /// Whether two copies of the run have a byte in common, as [`overlaps`](Self::overlaps) finds.
    #[doc(hidden)]
    pub fn overlaps_itself(&self) -> bool {
        let mut inner = Self::from(0..self.run);
        // Two copies differ first on some axis, and can be moved so that one is the first on it.
        self.repeats.iter().rev().any(|&Repeat { count, stride }| {
            let mut whole = inner.clone();
            whole.repeats.insert(0, Repeat { count, stride });
            whole.span.1 += (count - 1) * stride;
            let mut later = Self { span: (stride, whole.span.1), ..whole.clone() };
            later.repeats[0].count -= 1;
            std::mem::replace(&mut inner, whole).overlaps(&later)
        })
    }
}

/// A range that runs backwards is empty.
impl From<Range<usize>> for Footprint {
    fn from(bytes: Range<usize>) -> Self {
        let run = bytes.len();
        Self { span: (bytes.start, bytes.start + run), run, repeats: Vec::new(), blocks: None }
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(blocks) = &self.blocks {
            write!(f, "{} blocks in ", blocks.len())?;
        } else if !self.repeats.is_empty() {
            write!(f, "runs of {} in ", self.run)?;
        }
        write!(f, "bytes {:?}", self.span())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// With each of its bytes, as often as it has them.
    fn random(rng: &mut fastrand::Rng) -> (Footprint, Vec<usize>) {
        if rng.usize(..4) == 0 {
            let block = |start| start..start + start % 5;
            let blocks = Vec::from_iter((0..rng.usize(..6)).map(|_| block(rng.usize(..90))));
            let bytes = BTreeSet::from_iter(blocks.iter().cloned().flatten());
            return (Footprint::of_blocks(blocks), Vec::from_iter(bytes));
        }
        let (start, run) = (rng.usize(..40), rng.usize(..4));
        let repeats: Vec<_> = (0..rng.usize(..4))
            .map(|_| Repeat { count: rng.usize(1..5), stride: rng.usize(..30) })
            .collect();
        let bytes = repeats.iter().fold(Vec::from_iter(start..start + run), |bytes, repeat| {
            (0..repeat.count)
                .flat_map(|n| bytes.iter().map(move |b| b + n * repeat.stride))
                .collect()
        });
        (Footprint::new(start, run, repeats).unwrap(), bytes)
    }

    #[test]
    fn overlaps_are_those_of_the_listed_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let ((a, ours), (b, theirs)) = (random(&mut rng), random(&mut rng));
            let set = BTreeSet::from_iter(&ours);
            assert_eq!(a.overlaps(&b), theirs.iter().any(|byte| set.contains(byte)), "{a:?} {b:?}");
            assert_eq!(a.overlaps_itself(), set.len() < ours.len(), "{a:?}");
        }
    }

    #[test]
    fn parts_of_a_large_array_are_told_apart() {
        let part = |start, run, axes: &[(usize, usize)]| {
            let repeats = axes.iter().map(|&(count, stride)| Repeat { count, stride });
            Footprint::new(start, run, repeats).unwrap()
        };
        let rows = (1 << 24, 4096);
        assert!(!part(0, 2048, &[rows]).overlaps(&part(2048, 2048, &[rows])));
        assert!(part(0, 2049, &[rows]).overlaps(&part(2048, 2048, &[rows])));
        assert!(!part(0, 4, &[(1 << 30, 8)]).overlaps(&part(4, 4, &[(1 << 28, 24)])));
        assert!(!part(0, 4, &[rows, (512, 8)]).overlaps(&part(4, 4, &[rows, (256, 16)])));
        let (even_rows, first_rows) = ((250_000, 64), (250_000, 32));
        assert!(!part(0, 4, &[even_rows, (2, 8)]).overlaps(&part(16, 4, &[first_rows, (2, 8)])));
        assert!(Footprint::new(1, 1, [Repeat { count: usize::MAX, stride: 1 }]).is_err());
    }
}
