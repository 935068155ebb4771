//! The transfer benchmarks' data, and their baselines' copies.

use std::{ptr, thread, time::Duration};

use cuda_graph::{DeviceBuffer, PinnedBuffer, Pod, sys::*};
use cuda_suite::Rig;

use crate::{Result, timing::timed};

/// Random values, in ordinary memory that has been touched.
pub fn random<T: Pod + Send>(len: usize, value: impl Fn(&mut fastrand::Rng) -> T + Sync) -> Vec<T> {
    let mut all = vec![T::zeroed(); len];
    thread::scope(|scope| {
        for part in all.chunks_mut(len.div_ceil(8)) {
            scope.spawn(|| {
                let mut rng = fastrand::Rng::new();
                part.fill_with(|| value(&mut rng));
            });
        }
    });
    all
}

pub fn random_floats(len: usize) -> Vec<f32> {
    random(len, |rng| 1000.0 * (rng.f32() - 0.5))
}

pub fn random_bytes(len: usize) -> Vec<u8> {
    random(len, |rng| rng.u8(..))
}

pub fn expect(is_right: bool) -> Result<()> {
    if is_right { Ok(()) } else { Err("the result is wrong".into()) }
}

/// Times `queue` on the default stream, and a wait.
pub fn raw(t: &Rig, queue: impl FnOnce(&Driver) -> Result<(), Error>) -> Result<Duration> {
    let handle = t.context.handle();
    // SAFETY: every context has a default stream.
    let wait = |()| unsafe { handle.driver().cuStreamSynchronize(ptr::null_mut()) };
    Ok(handle.enter(|driver| Ok(timed(|| queue(driver).and_then(wait))?.0))?)
}

/// Memory of its own for a raw linear copy.
pub struct Baseline {
    addresses: [CUdeviceptr; 2],
    bytes: usize,
    _owners: [cuda_graph::Owner; 2],
}

impl Baseline {
    /// From pinned memory.
    pub fn upload(t: &Rig, bytes: usize) -> Result<Self> {
        let data = random_bytes(bytes);
        let (host, device) = (
            PinnedBuffer::from_slice(&t.context, &data)?,
            DeviceBuffer::from_slice(&t.context, &data)?,
        );
        Ok(Self {
            addresses: [host.address(), device.address()],
            bytes,
            _owners: [host.owner(), device.owner()],
        })
    }

    pub fn download(t: &Rig, bytes: usize) -> Result<Self> {
        Self::upload(t, bytes)
            .map(|up| Self { addresses: [up.addresses[1], up.addresses[0]], ..up })
    }

    /// It reads and writes `traffic` bytes in all.
    pub fn on_device(t: &Rig, traffic: usize) -> Result<Self> {
        let bytes = traffic / 2;
        let (from, to) = (
            DeviceBuffer::from_slice(&t.context, &random_bytes(bytes))?,
            DeviceBuffer::<u8>::zeroed(&t.context, bytes)?,
        );
        Ok(Self {
            addresses: [from.address(), to.address()],
            bytes,
            _owners: [from.owner(), to.owner()],
        })
    }

    pub fn run(&self, t: &Rig) -> Result<Duration> {
        let [from, to] = self.addresses;
        // SAFETY: both have this many bytes, and outlive the wait.
        raw(t, |driver| unsafe { driver.cuMemcpyAsync(to, from, self.bytes, ptr::null_mut()) })
    }
}
