//! The limits on what copies take: memory for staging, processor time, and time to compile a kernel.

use cuda_graph::{
    Context, DeviceBuffer,
    half::bf16,
    transfer::{convert, copy, view},
};

use crate::{
    Result,
    link::expect,
    timing::{timed, without_jit_cache},
};

/// The argument that makes this program time one copy and end.
pub const FIRST_COPY: &str = "--first-copy";

/// Prints the seconds of a process's first converting copy. It is an upload through the ring, and needs
/// the largest of the kernels.
pub fn first_copy() -> Result<()> {
    const SIDE: usize = 4096;
    let context = Context::new(0)?;
    let (host, device) =
        (vec![bf16::ONE; SIDE * SIDE], DeviceBuffer::<f32>::zeroed(&context, SIDE * SIDE)?);
    let (from, to) =
        (view(&host)?.reshape(&[SIDE; 2])?.transpose(), view(&device)?.reshape(&[SIDE; 2])?);
    let (time, ()) = timed(|| copy(convert(from), to, None))?;
    expect(device.to_vec()?.iter().all(|&value| value == 1.0))?;
    println!("{}", time.as_secs_f64());
    Ok(())
}

/// How many cores the process keeps busy during uploads of 1 GiB, and during downloads.
#[cfg(unix)]
fn busy_cores(context: &Context) -> Result<[f64; 2]> {
    let cpu_seconds = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the place is valid.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let mut host = vec![1u8; 1 << 30];
    let device = DeviceBuffer::from_slice(context, &host)?;
    let cores = |work: &mut dyn FnMut() -> cuda_graph::Result<()>| -> Result<f64> {
        let before = cpu_seconds();
        let (time, ()) = timed(|| (0..10).try_for_each(|_| work()))?;
        Ok((cpu_seconds() - before) / time.as_secs_f64())
    };
    Ok([cores(&mut || copy(&host, &device, None))?, cores(&mut || copy(&device, &mut host, None))?])
}

/// `most_staging` is the most pinned memory that the ring had after any benchmark.
pub fn report(context: &Context, most_staging: usize, json: bool) -> Result<()> {
    let [seconds] = without_jit_cache(FIRST_COPY)?;
    let (mebibytes, gpu) = (most_staging >> 20, context.device_name()?);
    if json {
        println!(
            "{{\"name\": \"limits\", \"staging_mib\": {mebibytes}, \"first_copy_s\": {seconds:.3}, \"gpu\": {gpu:?}}}"
        );
    } else {
        println!("staging took at most {mebibytes} MiB of pinned memory (limit 128)");
        println!("the first converting copy, with no JIT cache, took {seconds:.3} s (limit 0.5)");
        #[cfg(unix)]
        println!("an upload and a download kept {:.1?} cores busy", busy_cores(context)?);
    }
    Ok(())
}
