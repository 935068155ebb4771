//! `pitch_sweep`: rows of every length, at twice that pitch on the host.

use std::{env, ptr, time::Duration};

use cuda_graph::{
    DeviceBuffer, Fill, PinnedBuffer,
    sys::{CUDA_MEMCPY2D, CUmemorytype},
    transfer::{copy, view},
};
use cuda_suite::Rig;

use crate::{
    Result,
    link::{expect, random_bytes, raw},
    timing::{Medians, compare, timed},
};

const BYTES: usize = 16 << 20;
const ROUNDS: usize = 21;

#[derive(Clone, Copy, Debug)]
struct Case {
    width: usize,
    is_pinned: bool,
    is_upload: bool,
}

/// The baseline's packing on one thread, compiled for the length of its rows where they are short.
fn pack(case: Case, rows: &mut [u8], packed: &mut [u8]) {
    #[inline(always)]
    fn rows_of(width: usize, is_upload: bool, rows: &mut [u8], packed: &mut [u8]) {
        let pairs = rows.chunks_exact_mut(2 * width).zip(packed.chunks_exact_mut(width));
        match is_upload {
            true => pairs.for_each(|(row, packed)| packed.copy_from_slice(&row[..width])),
            false => pairs.for_each(|(row, packed)| row[..width].copy_from_slice(packed)),
        }
    }
    match case.width {
        1 => rows_of(1, case.is_upload, rows, packed),
        4 => rows_of(4, case.is_upload, rows, packed),
        16 => rows_of(16, case.is_upload, rows, packed),
        64 => rows_of(64, case.is_upload, rows, packed),
        width => rows_of(width, case.is_upload, rows, packed),
    }
}

struct Memory {
    pageable: Vec<u8>,
    pinned: PinnedBuffer<u8>,
    /// The baseline packs into this.
    packed: PinnedBuffer<u8>,
    device: DeviceBuffer<u8>,
}

impl Memory {
    fn with_rows<T>(&mut self, case: Case, visit: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        Ok(if case.is_pinned {
            visit(&mut self.pinned.write()?)
        } else {
            visit(&mut self.pageable)
        })
    }

    fn ours(&mut self, case: Case) -> Result<Duration> {
        let shape = [BYTES / case.width, 2, case.width];
        let device = view(&self.device)?.reshape(&[shape[0], case.width])?;
        let pinned = view(&self.pinned)?.reshape(&shape)?.index(1, 0)?;
        let pageable = view(&mut self.pageable)?.reshape(&shape)?.index(1, 0)?;
        let run = || match (case.is_pinned, case.is_upload) {
            (true, true) => copy(pinned, device, None),
            (true, false) => copy(device, pinned, None),
            (false, true) => copy(pageable, device, None),
            (false, false) => copy(device, pageable, None),
        };
        Ok(timed(run)?.0)
    }

    fn pitched(&mut self, t: &Rig, case: Case) -> Result<Duration> {
        let (width, device) = (case.width, self.device.address());
        let (on_host, on_device) =
            (CUmemorytype::CU_MEMORYTYPE_HOST, CUmemorytype::CU_MEMORYTYPE_DEVICE);
        self.with_rows(case, |rows| {
            let mut c =
                CUDA_MEMCPY2D { WidthInBytes: width, Height: BYTES / width, ..Default::default() };
            if case.is_upload {
                (c.srcMemoryType, c.srcHost, c.srcPitch) =
                    (on_host, rows.as_ptr().cast(), 2 * width);
                (c.dstMemoryType, c.dstDevice, c.dstPitch) = (on_device, device, width);
            } else {
                (c.srcMemoryType, c.srcDevice, c.srcPitch) = (on_device, device, width);
                (c.dstMemoryType, c.dstHost, c.dstPitch) =
                    (on_host, rows.as_mut_ptr().cast(), 2 * width);
            }
            // SAFETY: the rows lie within both sides, which outlive the wait.
            raw(t, |driver| unsafe { driver.cuMemcpy2DAsync(&c, ptr::null_mut()) })
        })?
    }

    fn packing(&mut self, t: &Rig, case: Case) -> Result<Duration> {
        let (buffer, device) = (self.packed.clone(), self.device.address());
        let (to, from) =
            if case.is_upload { (device, buffer.address()) } else { (buffer.address(), device) };
        // SAFETY: both have this many bytes, no guard is held meanwhile, and they outlive the wait.
        let link =
            || raw(t, |driver| unsafe { driver.cuMemcpyAsync(to, from, BYTES, ptr::null_mut()) });
        let mut on_host = || -> Result<Duration> {
            let mut packed = buffer.write()?;
            let run = |rows: &mut [u8]| {
                timed(|| {
                    pack(case, rows, &mut packed);
                    Ok(())
                })
            };
            self.with_rows(case, run)?.map(|(time, ())| time)
        };
        Ok(if case.is_upload { on_host()? + link()? } else { link()? + on_host()? })
    }

    /// From a destination of zeros.
    fn check(&mut self, t: &Rig, case: Case, data: &[u8]) -> Result<()> {
        if case.is_upload {
            self.with_rows(case, |rows| rows.copy_from_slice(data))?;
            t.stream.submit(Fill::new(&self.device, 0)?)?;
        } else {
            self.with_rows(case, |rows| rows.fill(0))?;
            copy(&data[..BYTES], &self.device, None)?;
        }
        self.ours(case)?;
        let (device, mut packed) = (self.device.to_vec()?, vec![0; BYTES]);
        self.with_rows(case, |rows| pack(Case { is_upload: true, ..case }, rows, &mut packed))?;
        self.with_rows(case, |rows| rows.copy_from_slice(data))?;
        expect(device == packed && device[..case.width] == data[..case.width])
    }
}

/// The worst of all cases. With `BENCH_CASES` set, it prints each.
pub fn pitch_sweep(t: &Rig) -> Result<Medians> {
    let data = random_bytes(2 * BYTES);
    let mut memory = Memory {
        pageable: data.clone(),
        pinned: PinnedBuffer::from_slice(&t.context, &data)?,
        packed: PinnedBuffer::from_slice(&t.context, &data[..BYTES])?,
        device: DeviceBuffer::from_slice(&t.context, &data[..BYTES])?,
    };
    let mut worst = Medians { ours_us: 0.0, baseline_us: 1.0 };
    for width in (0..=20).step_by(2).map(|bits| 1 << bits) {
        for (is_pinned, is_upload) in [(true, true), (true, false), (false, true), (false, false)] {
            let case = Case { width, is_pinned, is_upload };
            // The slower baseline can take seconds, so it runs no more once it is twice the other.
            let mut best = [Duration::MAX; 2];
            for _ in 0..3 {
                best[0] = best[0].min(memory.packing(t, case)?);
                if best[1] == Duration::MAX || best[1] < 2 * best[0] {
                    best[1] = best[1].min(memory.pitched(t, case)?);
                }
            }
            let shared = std::cell::RefCell::new(&mut memory);
            let baseline = || match best[0] < best[1] {
                true => shared.borrow_mut().packing(t, case),
                false => shared.borrow_mut().pitched(t, case),
            };
            let medians = compare(ROUNDS, || shared.borrow_mut().ours(case), baseline)?;
            memory.check(t, case, &data)?;
            if env::var_os("BENCH_CASES").is_some() {
                eprintln!("{case:?}: {:.0} µs, ratio {:.2}", medians.ours_us, medians.ratio());
            }
            worst = if medians.ratio() > worst.ratio() { medians } else { worst };
        }
    }
    Ok(worst)
}
