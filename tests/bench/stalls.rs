//! The latency of one call while something unrelated to it goes on. Each baseline is the same call without that.

use std::{thread, time::Duration};

use cuda_graph::{DeviceBuffer, PinnedBuffer, Stream, flush};
use cuda_suite::Rig;

use crate::{
    Result,
    chain::Chain,
    link::{expect, random_bytes},
    timing::{Medians, compare, timed},
};

const ROUNDS: usize = 5;
const LARGE: usize = 2 << 30;
/// How long another thread has to get into its call.
const HEAD_START: Duration = Duration::from_millis(10);
/// How long a slow kernel runs. A call that is held up by it takes nearly as long.
const SLOW: Duration = Duration::from_millis(100);

/// Times `call` soon after another thread has begun `other`.
fn time_beside<T, U: Send>(
    other: impl FnOnce() -> cuda_graph::Result<U> + Send,
    call: impl FnOnce() -> cuda_graph::Result<T>,
) -> Result<(Duration, T, U)> {
    thread::scope(|scope| {
        let other = scope.spawn(other);
        thread::sleep(HEAD_START);
        let (time, value) = timed(call)?;
        Ok((time, value, other.join().map_err(|_| "the other thread panicked")??))
    })
}

/// Runs `work` while `stream` runs a slow kernel, whose end depends on no call of the driver.
fn with_slow_kernel<T>(t: &Rig, stream: &Stream, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let gate = t.gate_on(stream)?;
    let value = thread::scope(|scope| {
        scope.spawn(move || {
            thread::sleep(SLOW);
            drop(gate);
        });
        work()
    })?;
    stream.synchronize()?;
    Ok(value)
}

/// `zeroed` of 1 KiB, while another thread is in a `from_slice` of 2 GiB.
pub fn zeroed_beside_upload(t: &Rig) -> Result<Medians> {
    let data = random_bytes(LARGE);
    let round = |uploads: bool| {
        let (time, buffer, large) = time_beside(
            || uploads.then(|| DeviceBuffer::from_slice(&t.context, &data)).transpose(),
            || DeviceBuffer::<u8>::zeroed(&t.context, 1024),
        )?;
        expect(buffer.to_vec()? == [0; 1024])?;
        if let Some(large) = large {
            expect(large.slice(LARGE - 1024..)?.to_vec()? == data[LARGE - 1024..])?;
        }
        flush()?;
        Ok(time)
    };
    compare(ROUNDS, || round(true), || round(false))
}

/// A launch and a wait, 3 ms after 2 GiB of pinned buffers were dropped in an idle context.
pub fn launch_after_drop(t: &Rig) -> Result<Medians> {
    let chain = Chain::new(t, 1)?;
    let exec = chain.build(t)?.0.instantiate()?;
    let launch = || exec.launch(&t.stream).and_then(|()| t.stream.synchronize());
    let round = |count: usize| {
        let buffers = (0..count).map(|_| PinnedBuffer::<u8>::zeroed(&t.context, LARGE / 8));
        let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        launch()?;
        // The context falls idle.
        thread::sleep(Duration::from_millis(100));
        drop(buffers);
        thread::sleep(Duration::from_millis(3));
        let (time, ()) = timed(launch)?;
        chain.check(2)?;
        flush()?;
        t.context.trim()?;
        Ok(time)
    };
    // Pinning that much takes a second or so.
    compare(3, || round(8), || round(0))
}

/// A wait for an idle stream, while another thread queues 40 launches behind a slow kernel.
pub fn wait_beside_queue(t: &Rig) -> Result<Medians> {
    let (chain, busy, idle) =
        (Chain::new(t, 1)?, Stream::non_blocking(&t.context)?, Stream::non_blocking(&t.context)?);
    let exec = chain.build(t)?.0.instantiate()?;
    let round = |launches: usize| {
        let queue = || (0..launches).try_for_each(|_| exec.launch(&busy));
        let (time, ..) = with_slow_kernel(t, &busy, || time_beside(queue, || idle.synchronize()))?;
        chain.check(launches)?;
        Ok(time)
    };
    compare(ROUNDS, || round(40), || round(0))
}

/// A launch and a wait on one stream, while a second runs a slow kernel and another thread calls `to_vec` on a
/// buffer that neither uses.
pub fn launch_beside_read(t: &Rig) -> Result<Medians> {
    let (chain, busy, free) =
        (Chain::new(t, 1)?, Stream::new(&t.context)?, Stream::new(&t.context)?);
    let (exec, value) = (chain.build(t)?.0.instantiate()?, fastrand::u32(..));
    let unrelated = t.word(value)?;
    let round = |reads: bool| {
        let read = || reads.then(|| unrelated.to_vec()).transpose();
        let launch = || exec.launch(&free).and_then(|()| free.synchronize());
        let (time, (), found) = with_slow_kernel(t, &busy, || time_beside(read, launch))?;
        expect(found.is_none_or(|found| found == [value]))?;
        chain.check(1)?;
        Ok(time)
    };
    compare(ROUNDS, || round(true), || round(false))
}
