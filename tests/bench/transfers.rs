//! The transfer benchmarks.

use std::{ptr, time::Duration};

use cuda_graph::{
    DeviceBuffer, DevicePtr, Event, Grid, PinnedBuffer, Pod, Stream,
    half::bf16,
    sys::CUstream,
    transfer::{
        DeviceView, ElementType, F8E4M3, F8Overflow, convert, copy, hand_over,
        safetensors::TensorFile, view,
    },
};
use cuda_suite::{Rig, TempFile, converted};

use crate::{
    Result,
    link::{Baseline, expect, random, random_bytes, random_floats, raw},
    timing::{Medians, compare, discard, timed},
};

const SIDE: usize = 16_384;
const LEN: usize = SIDE * SIDE;
const BYTES: usize = 4 * LEN;
const LINK_ROUNDS: usize = 21;
const DEVICE_ROUNDS: usize = 200;

fn against(
    t: &Rig,
    baseline: &Baseline,
    rounds: usize,
    mut ours: impl FnMut() -> cuda_graph::Result<()>,
) -> Result<Medians> {
    compare(rounds, || Ok(timed(&mut ours)?.0), || baseline.run(t))
}

fn matrix<T: Pod>(buffer: &DeviceBuffer<T>) -> Result<DeviceView<T>> {
    Ok(view(buffer)?.reshape(&[SIDE, buffer.len() / SIDE])?)
}

fn is_transposed(matrix: &[f32], other: &[f32]) -> bool {
    // In bands, for the cache's sake.
    (0..SIDE).step_by(16).all(|band| {
        (0..SIDE).all(|row| {
            (band..band + 16)
                .all(|column| matrix[row * SIDE + column] == other[column * SIDE + row])
        })
    })
}

fn is_narrowed(wide: &[f32], narrow: &[bf16]) -> bool {
    wide.iter().map(|&value| bf16::from_f32(value)).eq(narrow.iter().copied())
}

pub fn upload_pinned(t: &Rig) -> Result<Medians> {
    let host = PinnedBuffer::from_slice(&t.context, &random_floats(LEN))?;
    let device = DeviceBuffer::zeroed(&t.context, LEN)?;
    let medians =
        against(t, &Baseline::upload(t, BYTES)?, LINK_ROUNDS, || copy(&host, &device, None))?;
    expect(device.to_vec()? == *host.read()?).map(|()| medians)
}

pub fn upload(t: &Rig) -> Result<Medians> {
    let (host, device) = (random_floats(LEN), DeviceBuffer::zeroed(&t.context, LEN)?);
    let medians =
        against(t, &Baseline::upload(t, BYTES)?, LINK_ROUNDS, || copy(&host, &device, None))?;
    expect(device.to_vec()? == host).map(|()| medians)
}

pub fn download(t: &Rig) -> Result<Medians> {
    let (data, mut host) = (random_floats(LEN), random_floats(LEN));
    let device = DeviceBuffer::from_slice(&t.context, &data)?;
    let medians =
        against(t, &Baseline::download(t, BYTES)?, LINK_ROUNDS, || copy(&device, &mut host, None))?;
    expect(host == data).map(|()| medians)
}

pub fn upload_convert(t: &Rig) -> Result<Medians> {
    let (host, device) = (random_floats(LEN), DeviceBuffer::<bf16>::zeroed(&t.context, LEN)?);
    let medians = against(t, &Baseline::upload(t, BYTES)?, LINK_ROUNDS, || {
        copy(convert(&host), &device, None)
    })?;
    expect(is_narrowed(&host, &device.to_vec()?)).map(|()| medians)
}

fn random_halves() -> Vec<bf16> {
    random(LEN, |rng| bf16::from_f32(1000.0 * (rng.f32() - 0.5)))
}

pub fn download_convert(t: &Rig) -> Result<Medians> {
    let (data, mut host) = (random_halves(), random_floats(LEN));
    let device = DeviceBuffer::from_slice(&t.context, &data)?;
    let medians = against(t, &Baseline::download(t, BYTES)?, LINK_ROUNDS, || {
        copy(convert(&device), &mut host, None)
    })?;
    expect(data.iter().map(|half| half.to_f32()).eq(host)).map(|()| medians)
}

pub fn upload_columns(t: &Rig) -> Result<Medians> {
    let (host, device) = (random_floats(LEN), DeviceBuffer::zeroed(&t.context, LEN / 2)?);
    let (left, half) =
        (view(&host)?.reshape(&[SIDE, SIDE])?.slice(1, ..SIDE / 2)?, matrix(&device)?);
    let medians =
        against(t, &Baseline::upload(t, BYTES / 2)?, LINK_ROUNDS, || copy(&left, &half, None))?;
    expect(device.to_vec()?.chunks(SIDE / 2).eq(host.chunks(SIDE / 2).step_by(2))).map(|()| medians)
}

/// Into every second run of `width` elements.
fn download_runs(t: &Rig, width: usize) -> Result<Medians> {
    let (data, before) = (random_floats(LEN / 2), random_floats(LEN));
    let (device, mut host) = (DeviceBuffer::from_slice(&t.context, &data)?, before.clone());
    let source = view(&device)?.reshape(&[LEN / 2 / width, width])?;
    let mut runs = view(&mut host)?.reshape(&[LEN / 2 / width, 2, width])?.index(1, 0)?;
    let medians = against(t, &Baseline::download(t, BYTES / 2)?, LINK_ROUNDS, || {
        copy(&source, &mut runs, None)
    })?;
    let pairs = host.chunks(2 * width).zip(data.chunks(width).zip(before.chunks(2 * width)));
    expect({ pairs }.all(|(got, (new, old))| got[..width] == *new && got[width..] == old[width..]))
        .map(|()| medians)
}

pub fn download_columns(t: &Rig) -> Result<Medians> {
    download_runs(t, SIDE / 2)
}

pub fn download_interleaved(t: &Rig) -> Result<Medians> {
    download_runs(t, 1)
}

pub fn upload_transposed(t: &Rig) -> Result<Medians> {
    let (host, device) = (random_floats(LEN), DeviceBuffer::zeroed(&t.context, LEN)?);
    let (from, to) = (view(&host)?.reshape(&[SIDE, SIDE])?.transpose(), matrix(&device)?);
    let medians = against(t, &Baseline::upload(t, BYTES)?, LINK_ROUNDS, || copy(&from, &to, None))?;
    expect(is_transposed(&host, &device.to_vec()?)).map(|()| medians)
}

pub fn upload_handed_over(t: &Rig) -> Result<Medians> {
    let (mut host, device) = (random_floats(LEN), DeviceBuffer::zeroed(&t.context, LEN)?);
    let medians = against(t, &Baseline::upload(t, BYTES)?, LINK_ROUNDS, || {
        copy(hand_over(&mut host)?, &device, Some(&t.stream))?.wait().map(|back| host = back)
    })?;
    expect(device.to_vec()? == host).map(|()| medians)
}

pub fn download_handed_over(t: &Rig) -> Result<Medians> {
    let (data, mut host) = (random_floats(LEN), random_floats(LEN));
    let device = DeviceBuffer::from_slice(&t.context, &data)?;
    let medians = against(t, &Baseline::download(t, BYTES)?, LINK_ROUNDS, || {
        copy(&device, hand_over(&mut host)?, Some(&t.stream))?.wait().map(|back| host = back)
    })?;
    expect(host == data).map(|()| medians)
}

pub fn device_convert(t: &Rig) -> Result<Medians> {
    let data = random_floats(LEN);
    let (from, to) = (
        DeviceBuffer::from_slice(&t.context, &data)?,
        DeviceBuffer::<bf16>::zeroed(&t.context, LEN)?,
    );
    let medians = against(t, &Baseline::on_device(t, 6 * LEN)?, DEVICE_ROUNDS, || {
        copy(convert(&from), &to, None)
    })?;
    expect(is_narrowed(&data, &to.to_vec()?)).map(|()| medians)
}

pub fn device_convert_f8(t: &Rig) -> Result<Medians> {
    let data = random_halves();
    let (from, to) = (
        DeviceBuffer::from_slice(&t.context, &data)?,
        DeviceBuffer::<F8E4M3>::zeroed(&t.context, LEN)?,
    );
    let medians = against(t, &Baseline::on_device(t, 3 * LEN)?, DEVICE_ROUNDS, || {
        copy(convert(&from), &to, None)
    })?;
    let exact = |bits| {
        F8E4M3(converted(bits, ElementType::BF16, ElementType::F8E4M3, F8Overflow::Saturate) as u8)
    };
    let table = Vec::from_iter((0..1 << 16).map(exact));
    expect(data.iter().map(|half| table[usize::from(half.to_bits())]).eq(to.to_vec()?))
        .map(|()| medians)
}

pub fn device_transposed(t: &Rig) -> Result<Medians> {
    let data = random_floats(LEN);
    let (source, result) =
        (DeviceBuffer::from_slice(&t.context, &data)?, DeviceBuffer::zeroed(&t.context, LEN)?);
    let (from, to) = (matrix(&source)?.transpose(), matrix(&result)?);
    let medians =
        against(t, &Baseline::on_device(t, 2 * BYTES)?, DEVICE_ROUNDS, || copy(&from, &to, None))?;
    expect(is_transposed(&data, &result.to_vec()?)).map(|()| medians)
}

pub fn load_safetensors(t: &Rig) -> Result<Medians> {
    const SHAPE: &[usize] = &[1024, 2048];
    let (data, names) =
        (random_floats(64 << 21), Vec::from_iter((0..64).map(|n| format!("layer.{n:02}"))));
    let tensors = names
        .iter()
        .zip(data.chunks(1 << 21))
        .map(|(name, part)| (&name[..], "F32", SHAPE, bytemuck::cast_slice(part)));
    let (file, baseline) =
        (TempFile::with_tensors(&Vec::from_iter(tensors)), Baseline::upload(t, 4 * data.len())?);
    let load = || TensorFile::open(&file)?.load(&t.context);
    // The pool gives back some of what is dropped, which slows the next copy. So the baseline has a warm-up.
    let warm_baseline = || baseline.run(t).and_then(|_| baseline.run(t));
    let medians = compare(LINK_ROUNDS, || discard(timed(load)?), warm_baseline)?;
    for (tensor, part) in load()?.into_values().zip(data.chunks(1 << 21)) {
        expect(tensor.typed::<f32>()?.to_buffer()?.to_vec()? == part)?;
    }
    Ok(medians)
}

pub fn small_upload(t: &Rig) -> Result<Medians> {
    let host = random_bytes(4096);
    let [ours, theirs] = [(); 2].map(|()| DeviceBuffer::zeroed(&t.context, host.len()));
    let (ours, theirs, from) = (ours?, theirs?, host.as_ptr().cast());
    let to = theirs.address();
    let medians = compare(
        10_000,
        || Ok(timed(|| copy(&host, &ours, None))?.0),
        || {
            // SAFETY: both have this many bytes, and outlive the wait.
            raw(t, |driver| unsafe {
                driver.cuMemcpyHtoDAsync(to, from, host.len(), ptr::null_mut())
            })
        },
    )?;
    expect(ours.to_vec()? == host && theirs.to_vec()? == host).map(|()| medians)
}

/// Each block goes up on one stream, is negated on a second, and comes down on a third.
pub fn pipeline(t: &Rig) -> Result<Medians> {
    const BLOCKS: usize = 64;
    const BLOCK: usize = LEN / BLOCKS;
    const ROUNDS: usize = 21;
    let data = random_floats(LEN);
    let (host, device) = (
        PinnedBuffer::from_slice(&t.context, &data)?,
        DeviceBuffer::<f32>::zeroed(&t.context, LEN)?,
    );
    let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
    let raw_scale = crate::raw::function(t, "scale")?;
    let streams =
        (0..6).map(|_| Stream::non_blocking(&t.context)).collect::<Result<Vec<_>, _>>()?;
    let ([up, work, down], event) =
        ([&streams[0], &streams[1], &streams[2]], Event::new(&t.context)?);
    let (grid, blocks) = (Grid::covering(BLOCK, 256), view(&host)?.reshape(&[BLOCKS, BLOCK])?);

    let ours = || -> cuda_graph::Result<()> {
        for index in 0..BLOCKS {
            let (block, x) = (
                blocks.clone().index(0, index)?,
                device.slice(index * BLOCK..(index + 1) * BLOCK)?,
            );
            copy(&block, &x, Some(up))?;
            up.record(&event).and_then(|()| work.wait_for(&event))?;
            // SAFETY: the kernel touches the block's elements.
            work.submit(unsafe { scale.launch(grid, (&x, -1.0, BLOCK as u32)) })?;
            work.record(&event).and_then(|()| down.wait_for(&event))?;
            copy(&x, &block, Some(down))?;
        }
        down.synchronize()
    };
    let baseline = || -> Result<Duration> {
        let [up, work, down]: [CUstream; 3] =
            [3, 4, 5].map(|index| streams[index].handle().as_raw());
        let (event, function, bytes) = (event.handle().as_raw(), raw_scale, 4 * BLOCK);
        // SAFETY: each block lies within both buffers, and these are the kernel's arguments. No guard is
        // held, and the work ends before this returns.
        let run = |driver: &cuda_graph::sys::Driver| unsafe {
            for offset in (0..BYTES as u64).step_by(bytes) {
                let (block, mut args) =
                    (host.address() + offset, (device.address() + offset, -1f32, BLOCK as u32));
                let mut params =
                    [(&raw mut args.0).cast(), (&raw mut args.1).cast(), (&raw mut args.2).cast()];
                driver.cuMemcpyAsync(args.0, block, bytes, up)?;
                driver
                    .cuEventRecord(event, up)
                    .and_then(|()| driver.cuStreamWaitEvent(work, event, 0))?;
                let blocks = grid.blocks().x;
                driver.cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    256,
                    1,
                    1,
                    0,
                    work,
                    params.as_mut_ptr(),
                    ptr::null_mut(),
                )?;
                driver
                    .cuEventRecord(event, work)
                    .and_then(|()| driver.cuStreamWaitEvent(down, event, 0))?;
                driver.cuMemcpyAsync(block, args.0, bytes, down)?;
            }
            driver.cuStreamSynchronize(down)
        };
        Ok(t.context.handle().enter(|driver| Ok(timed(|| run(driver))?.0))?)
    };
    let medians = compare(ROUNDS, || Ok(timed(ours)?.0), baseline)?;
    // Each side has negated it as often as the other.
    expect(*host.read()? == data)?;
    ours()?;
    expect(host.read()?.iter().zip(&data).all(|(got, was)| *got == -was)).map(|()| medians)
}
