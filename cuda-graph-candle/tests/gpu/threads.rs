//! Steps beside other threads that use their device.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use candle_core::{
    CpuStorage, CudaStorage, DType, Device, InplaceOp1, Layout, Result, Tensor, bail,
    cuda::cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
};
use cuda_graph_candle::{Graphed, KvCache};

use crate::{assert_fails, floats, gpu};

/// Runs `work` on a new thread, which has ended when this returns.
fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Rows of this length make cuBLAS split a product, and use its workspace.
const ROW: usize = 4096;

/// Uploads, allocates, multiplies, reads and drops.
fn plain_work(device: &Device) -> Result<()> {
    let x = Tensor::new(&[[1f32], [2.]], device)?.broadcast_as((2, 16 * ROW))?.contiguous()?;
    assert_eq!(floats(&(x.matmul(&x.t()?)? / (16 * ROW) as f64)?)?, [1., 2., 2., 4.]);
    Ok(())
}

/// Gives `x`, which has one element, after the GPU has worked for far longer than the host takes to queue that.
fn slowly(x: &Tensor) -> Result<Tensor> {
    const SIDE: usize = 512;
    let mean = (Tensor::ones((SIDE, SIDE), DType::F32, x.device())? / SIDE as f64)?;
    let mut rows = x.broadcast_as((16 * SIDE, SIDE))?.contiguous()?;
    for _ in 0..24 {
        rows = rows.matmul(&mean)?;
    }
    rows.flatten_all()?.narrow(0, 0, 1)?.force_contiguous()
}

#[test]
fn another_threads_work_in_the_midst_of_a_capture_runs_once_and_is_not_recorded() -> Result<()> {
    let device = gpu();
    let count = Tensor::zeros(1, DType::F32, &device)?;
    let (kept, (ran, runs)) = (count.clone(), mpsc::channel());
    let mut step = Graphed::builder(&device).build(move |x: &Tensor| {
        let square = x.matmul(x)?;
        elsewhere(|| {
            kept.slice_set(&(&kept + 1.)?, 0, 0)?;
            plain_work(kept.device())
        })?;
        ran.send(()).unwrap();
        square + 1.
    })?;
    for value in (0..10u8).map(f32::from) {
        assert_eq!(floats(&step.run(&Tensor::new(&[[value]], &device)?)?)?, [value * value + 1.]);
    }
    assert_eq!(floats(&count)?, [runs.try_iter().count() as f32]);
    assert_eq!((step.stats().builds, step.stats().imported), (1, 1), "{}", step.explain()?);
    Ok(())
}

#[test]
fn a_capture_that_another_thread_spoils_is_no_refusal() -> Result<()> {
    let (device, spoils) = (gpu(), AtomicBool::new(true));
    let stream = device.as_cuda_device()?.cuda_stream();
    let mut step = Graphed::builder(&device).build(move |x: &Tensor| {
        let negated = x.neg()?;
        let is_captured = stream.capture_status() == Ok(CU_STREAM_CAPTURE_STATUS_ACTIVE);
        if is_captured && spoils.swap(false, Relaxed) {
            assert!(elsewhere(|| stream.context().default_stream().record_event(None)).is_err());
        }
        negated + 1.
    })?;
    let x = Tensor::new(&[3f32], &device)?;
    assert_fails(step.run(&x), &["default stream", "call `run` again"]);
    assert_eq!(floats(&step.run(&x)?)?, [-2.]);
    Ok(())
}

/// Calls its function while it has a tensor locked, and leaves the tensor as it is.
struct WhileLocked<F>(F);

impl<F: Fn()> InplaceOp1 for WhileLocked<F> {
    fn name(&self) -> &'static str {
        "while-locked"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("while-locked is for CUDA tensors")
    }

    fn cuda_fwd(&self, _: &mut CudaStorage, _: &Layout) -> Result<()> {
        self.0();
        Ok(())
    }
}

#[test]
fn a_weight_that_is_dropped_just_ahead_of_a_launch_gives_no_stale_output() -> Result<()> {
    let device = gpu();
    let cache = KvCache::new(1, (1, 1, 8, 2), DType::F32, &device)?;
    let (x, weight) = (Tensor::new(&[1f32], &device)?, Tensor::new(&[2f32], &device)?);
    let weight = Arc::new(Mutex::new(weight));
    let kept = (cache.clone(), weight.clone());
    let mut scale = Graphed::builder(&device).build(move |x: &Tensor| {
        kept.0.advance(1)?;
        x * &*kept.1.lock().unwrap()
    })?;
    (0..4).try_for_each(|_| scale.run(&x).map(drop))?;

    // The call checks its pointers, and then waits to copy its input until the weight has gone.
    let (locked, is_locked) = mpsc::channel();
    let replace = WhileLocked(|| {
        locked.send(()).unwrap();
        thread::sleep(Duration::from_millis(200));
        *weight.lock().unwrap() = Tensor::new(&[3f32], &device).unwrap();
    });
    let output = thread::scope(|scope| {
        scope.spawn(|| x.inplace_op1(&replace).unwrap());
        is_locked.recv().unwrap();
        scale.run(&x)
    });
    assert_eq!((floats(&output?)?, cache.len()), (vec![3.], 5));
    Ok(())
}

#[test]
fn steps_build_while_other_threads_never_rest() -> Result<()> {
    let (device, is_over) = (gpu(), AtomicBool::new(false));
    let build = || {
        let mut step = Graphed::builder(&device).build(|x: &Tensor| x.matmul(&x.t()?)? + 1.)?;
        let lengths = (1..=24).flat_map(|len| [len; 5]);
        let each = lengths.map(|len| step.run(&Tensor::ones((1, len * ROW), DType::F32, &device)?));
        floats(&Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)?)
    };
    let work = || {
        while !is_over.load(Relaxed) {
            plain_work(&device)?;
        }
        Result::Ok(())
    };
    thread::scope(|scope| {
        let workers = [scope.spawn(work), scope.spawn(work)];
        let sums = scope.spawn(build).join();
        is_over.store(true, Relaxed);
        let expected = Vec::from_iter((1..=24).flat_map(|len| [(len * ROW + 1) as f32; 5]));
        assert_eq!(sums.unwrap()?, expected);
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}

#[test]
fn an_input_can_come_from_any_thread_and_an_output_can_go_to_any() -> Result<()> {
    // The copy of such an output takes longer than a read of its end.
    const LONG: usize = 1 << 23;
    let device = gpu();
    let mut step = Graphed::builder(&device)
        .build(|x: &Tensor| slowly(x)?.broadcast_as(LONG)?.contiguous())?;
    let (inputs, received) = mpsc::channel();
    let (asks, asked) = mpsc::channel::<f32>();
    let input = |value: f32| slowly(&Tensor::new(&[value], &device)?);
    thread::scope(|scope| {
        scope.spawn(move || asked.iter().for_each(|value| inputs.send(input(value)).unwrap()));
        for call in 0..12u8 {
            let value = f32::from(call);
            // The thread that made it lives on, or has ended with its work still queued.
            let x = match call % 2 {
                0 => asks.send(value).map(|()| received.recv().unwrap()).unwrap(),
                _ => elsewhere(|| input(value)),
            }?;
            let y = step.run(&x)?;
            let read_end =
                move || floats(&y.narrow(0, LONG - 1, 1)?.force_contiguous()?).inspect(|_| drop(x));
            assert_eq!(elsewhere(read_end)?, [value]);
        }
        drop(asks);
        Ok(())
    })
}

#[test]
fn a_step_moves_between_threads_as_its_scratch_memory_grows() -> Result<()> {
    let device = gpu();
    let total = Tensor::zeros(1, DType::F32, &device)?;
    let kept = total.clone();
    let mut add = Graphed::builder(&device)
        .state([total.clone()])
        .build(move |x: &Tensor| kept.slice_set(&(&kept + x.abs()?.sum_keepdim(0)?)?, 0, 0))?;
    for len in [1, 1 << 10, 1 << 21].repeat(5) {
        elsewhere(|| add.run(&Tensor::ones(len, DType::F32, &device)?))?;
    }
    assert_eq!((add.stats().builds, add.stats().imported), (3, 3), "{}", add.explain()?);
    elsewhere(|| drop(add));
    assert_eq!(floats(&total)?, [5. * (1 + (1 << 10) + (1 << 21)) as f32]);
    Ok(())
}

#[test]
fn a_step_with_a_constant_outlives_the_thread_that_built_it() -> Result<()> {
    let device = gpu();
    let x = Tensor::new(&[1f32, 2.], &device)?;
    let mut step = Graphed::builder(&device)
        .build(|x: &Tensor| x + Tensor::new(&[10f32, 20.], x.device())?)?;
    elsewhere(|| (0..5).try_for_each(|_| step.run(&x).map(drop)))?;
    assert_eq!(floats(&step.run(&x)?)?, [11., 22.]);
    assert_eq!(step.stats().builds, 2);
    Ok(())
}

#[test]
fn steps_on_two_threads_take_turns_with_one_gpu() -> Result<()> {
    let device = gpu();
    let scale = |device: &Device, factor: f64| {
        let mut step = Graphed::builder(device).build(move |x: &Tensor| (x * factor)?.sum_all())?;
        let sums = (1..=12).map(|len| step.run(&Tensor::ones(len, DType::F32, device)?));
        floats(&Tensor::stack(&sums.collect::<Result<Vec<_>>>()?, 0)?)
    };
    for other in [device.clone(), Device::new_cuda(0)?] {
        let sums = thread::scope(|scope| {
            let threads = [scope.spawn(|| scale(&device, 2.)), scope.spawn(|| scale(&other, 3.))];
            threads.map(|thread| thread.join().unwrap())
        });
        for (factor, sums) in [2., 3.].into_iter().zip(sums) {
            assert_eq!(sums?, Vec::from_iter((1..=12u8).map(|len| factor * f32::from(len))));
        }
    }
    Ok(())
}
