//! The ways in and out that programs start with, and a swap of many blocks.

use std::ptr;

use cuda_graph::{
    DeviceBuffer, PinnedBuffer,
    transfer::{Batch, copy},
};
use cuda_suite::Rig;

use crate::{
    Result,
    link::{expect, random_bytes, raw},
    timing::{Medians, compare, discard, timed},
};

const BYTES: usize = 1 << 30;
const ROUNDS: usize = 21;

const BLOCKS: usize = 8192;
const BLOCK: usize = 16 << 10;

pub fn from_slice(t: &Rig) -> Result<Medians> {
    let host = random_bytes(BYTES);
    let ours = || DeviceBuffer::from_slice(&t.context, &host);
    let baseline = || {
        let device = DeviceBuffer::zeroed(&t.context, BYTES)?;
        copy(&host, &device, None).map(|()| device)
    };
    let medians = compare(ROUNDS, || discard(timed(ours)?), || discard(timed(baseline)?))?;
    expect(ours()?.to_vec()? == host).map(|()| medians)
}

pub fn to_vec(t: &Rig) -> Result<Medians> {
    let data = random_bytes(BYTES);
    let device = DeviceBuffer::from_slice(&t.context, &data)?;
    let baseline = || {
        let mut host = vec![0u8; BYTES];
        copy(&device, &mut host, None).map(|()| host)
    };
    let medians =
        compare(ROUNDS, || discard(timed(|| device.to_vec())?), || discard(timed(baseline)?))?;
    expect(device.to_vec()? == data).map(|()| medians)
}

/// Half of a cache's blocks, in random order, each to a random place in another of the same size. The time includes
/// describing the batch.
pub fn swap_blocks(t: &Rig) -> Result<Medians> {
    let (data, mut rng) = (random_bytes(2 * BLOCKS * BLOCK), fastrand::Rng::with_seed(1));
    let device = DeviceBuffer::from_slice(&t.context, &data)?;
    let [ours, theirs] = [(); 2].map(|()| PinnedBuffer::<u8>::zeroed(&t.context, data.len()));
    let (ours, theirs) = (ours?, theirs?);
    let [from, to] = [(); 2].map(|()| {
        let mut starts = Vec::from_iter((0..data.len()).step_by(BLOCK));
        rng.shuffle(&mut starts);
        starts
    });
    let moves = || from.iter().copied().zip(to.iter().copied()).take(BLOCKS);
    let swap = || {
        let mut batch = Batch::new();
        for (from, to) in moves() {
            batch.add(&device.slice(from..from + BLOCK)?, &ours.slice(to..to + BLOCK)?)?;
        }
        batch.run(None)
    };
    let (source, destination) = (device.address(), theirs.address());
    let baseline = || {
        raw(t, |driver| {
            // SAFETY: each block lies within both buffers, which outlive the wait.
            moves().try_for_each(|(from, to)| unsafe {
                let (from, to) = (source + from as u64, destination + to as u64);
                driver.cuMemcpyAsync(to, from, BLOCK, ptr::null_mut())
            })
        })
    };
    let medians = compare(2 * ROUNDS, || Ok(timed(swap)?.0), baseline)?;
    let swapped = ours.read()?;
    expect(moves().all(|(from, to)| swapped[to..to + BLOCK] == data[from..from + BLOCK]))?;
    expect(*swapped == *theirs.read()?).map(|()| medians)
}
