//! A copy in pieces that host threads share, each of which fits a slot of the staging ring.

use super::walk::{Axis, DESTINATION, Dims, SOURCE, Side, Walk};
use crate::strided::prefetch::CACHE_LINE;

/// The link needs this much in one copy to reach its speed. More would fall out of the host's caches.
pub(crate) const SLOT_BYTES: usize = 2 << 20;

/// Less than this is not worth a thread and a driver call.
const LEAST_BYTES: usize = 256 << 10;

/// A smaller copy is cut into this many pieces, so that it still has all the threads.
const PIECES: usize = 14;

/// How much of a slot each piece of `total` bytes takes, if they are one of `peers` copies that run together.
pub(crate) fn chunk_bytes(total: usize, peers: usize) -> usize {
    total.div_ceil(PIECES.div_ceil(peers.max(1))).clamp(LEAST_BYTES, SLOT_BYTES)
}

/// Each piece is a box of the walk that follows the host side's memory, so the host reads or writes in
/// order, and the device does any transposing.
pub(crate) struct Chunks {
    walk: Walk,
    host: Side,
    /// The leading axes, along which the host's side repeats. Each piece has them whole.
    repeats: usize,
    /// The axis that is cut, and the steps of it in a piece. A piece has one step of those before.
    cut: (usize, usize),
    /// What a piece may take of a slot.
    most_bytes: usize,
    len: usize,
}

impl Chunks {
    /// The walk is not empty. It is one of `peers` that run together, and so have the threads busy sooner.
    pub(crate) fn new(walk: &Walk, host: Side, peers: usize) -> Self {
        Self::of(walk, host, |all| chunk_bytes(all, peers))
    }

    /// Threads that narrow their elements or serve short runs are slower than the link. They are faster with pieces of half a slot,
    /// and end closer together. A widening download keeps whole slots, since the link limits it.
    pub(crate) fn suited_to_threads(self) -> Self {
        let (size, packed) = (self.walk.sizes()[self.host], Self::slot_size(&self.walk));
        let run = self.walk.run_bytes(self.host);
        let is_slow = (self.host == SOURCE && size > packed) || run < CACHE_LINE;
        match is_slow && self.most_bytes > SLOT_BYTES / 2 {
            true => Self::of(&self.walk, self.host, |_| SLOT_BYTES / 2),
            false => self,
        }
    }

    /// `most_bytes` gives those of a piece, from those of all.
    fn of(walk: &Walk, host: Side, most_bytes: impl FnOnce(usize) -> usize) -> Self {
        let mut walk = walk.clone().in_order_of(host);
        let repeats = walk.dims.iter().take_while(|dim| dim.strides[host] == 0).count();
        if repeats == walk.dims.len() {
            walk.dims.push(Axis { len: 1, strides: [1; 2] });
        }
        let size = Self::slot_size(&walk);
        let all = walk.dims[repeats..].iter().map(|dim| dim.len).product::<usize>() * size;
        let most_bytes = most_bytes(all);
        let mut room = most_bytes / size;
        let mut axis = walk.dims.len() - 1;
        while axis > repeats && walk.dims[axis].len <= room {
            room /= walk.dims[axis].len;
            axis -= 1;
        }
        // Pieces of even size, which start at aligned addresses and on whole tiles where they can.
        let grain = (1 << (room / 4).max(1).ilog2()).min(256);
        let steps = walk.dims[axis].len;
        let step = steps.div_ceil(steps.div_ceil(room - room % grain)).next_multiple_of(grain);
        let outer: usize = walk.dims[repeats..axis].iter().map(|dim| dim.len).product();
        Self {
            walk,
            host,
            repeats,
            cut: (axis, step),
            most_bytes,
            len: outer * steps.div_ceil(step),
        }
    }

    /// A slot holds the narrower type, so that less crosses the link.
    fn slot_size(walk: &Walk) -> usize {
        walk.sizes()[SOURCE].min(walk.sizes()[DESTINATION])
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// It is still in the host side's order.
    fn piece(&self, mut index: usize) -> Walk {
        let (mut piece, (cut, step)) = (self.walk.clone(), self.cut);
        for axis in (self.repeats..=cut).rev() {
            let (len, step) = (piece.dims[axis].len, if axis == cut { step } else { 1 });
            let first = index % len.div_ceil(step) * step;
            index /= len.div_ceil(step);
            piece.narrow(axis, first, step.min(len - first));
        }
        piece
    }

    /// How much of the destination a piece writes.
    pub(crate) fn bytes(&self, index: usize) -> usize {
        self.piece(index).bytes(DESTINATION)
    }

    /// A piece that goes straight to its destination.
    pub(crate) fn direct(&self, index: usize) -> Walk {
        self.piece(index).in_order_of(DESTINATION)
    }

    /// A piece that goes by way of the slot at `address`: the host's leg, and the device's.
    pub(crate) fn staged(&self, index: usize, address: u64) -> [Walk; 2] {
        let (piece, size) = (self.piece(index), Self::slot_size(&self.walk));
        let mut packed = piece.dims.iter().map(|_| 0).collect::<Vec<_>>();
        let mut stride = size;
        for axis in (self.repeats..piece.dims.len()).rev() {
            packed[axis] = stride as isize;
            stride *= piece.dims[axis].len;
        }
        // With types of one size the host converts, so each `bool` that reaches it is its own work.
        let host_converts = piece.sizes()[1 - self.host] == size;
        [self.host, 1 - self.host].map(|kept| {
            let is_host = kept == self.host;
            let (mut starts, mut dims) = (piece.starts, Dims::new());
            starts[1 - kept] = address;
            for (dim, &stride) in piece.dims.iter().zip(&packed) {
                let mut dim = *dim;
                dim.strides[1 - kept] = stride;
                dims.extend((!is_host || stride != 0).then_some(dim));
            }
            Walk::new(starts, dims, size, piece.conversion.filter(|_| is_host == host_converts))
        })
    }
}
