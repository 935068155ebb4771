//! Steps that cannot be replayed get errors with the cause and the remedy, and leave the device usable.

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use candle_core::{DType, Device, Result, Tensor, cuda::WrapErr};
use cuda_graph_candle::{Graphed, KvCache};

use crate::{assert_fails, floats, gpu};

/// The first call of `step` fails, and so does the next.
#[track_caller]
fn assert_refused(
    checked_calls: usize,
    step: impl Fn(&Tensor) -> Result<Tensor> + Send + 'static,
    phrases: &[&str],
) -> Result<()> {
    let device = gpu();
    let x = Tensor::new(&[1f32, 2.], &device)?;
    let mut step = Graphed::builder(&device).checked_calls(checked_calls).build(step)?;
    assert_fails(step.run(&x), phrases);
    assert_fails(step.run(&x), phrases);
    drop(step);
    assert_eq!(floats(&x.neg()?)?, [-1., -2.]);
    assert_eq!(floats(&Graphed::builder(&device).build(Tensor::neg)?.run(&x)?)?, [-1., -2.]);
    Ok(())
}

#[test]
fn a_position_that_the_host_changes_between_calls_is_an_error() -> Result<()> {
    let device = gpu();
    let (rows, position) = (Tensor::zeros(4, DType::F32, &device)?, Arc::new(AtomicUsize::new(0)));
    let kept = (rows.clone(), position.clone());
    let mut write = Graphed::builder(&device)
        .state([rows.clone()])
        .build(move |x: &Tensor| kept.0.slice_set(x, 0, kept.1.load(Relaxed)))?;
    write.run(&Tensor::new(&[1f32], &device)?)?;
    position.store(1, Relaxed);
    assert_fails(
        write.run(&Tensor::new(&[2f32], &device)?),
        &["state tensor 0", "slice_set", "KvCache"],
    );
    assert_eq!(floats(&rows)?, [1., 0., 0., 0.]);
    Ok(())
}

#[test]
fn a_scalar_that_the_host_changes_between_calls_is_an_error() -> Result<()> {
    let device = gpu();
    let cache = KvCache::new(1, (1, 1, 8, 2), DType::F32, &device)?;
    let (x, factor) = (Tensor::new(&[1f32], &device)?, Arc::new(AtomicUsize::new(2)));
    let kept = (cache.clone(), factor.clone());
    let mut scale = Graphed::builder(&device).build(move |x: &Tensor| {
        kept.0.advance(1)?;
        x * kept.1.load(Relaxed) as f64
    })?;
    assert_eq!((floats(&scale.run(&x)?)?, floats(&scale.run(&x)?)?), (vec![2.], vec![2.]));
    factor.store(3, Relaxed);
    assert_fails(scale.run(&x), &["output 0", "baked in", "input tensor"]);
    assert_eq!(cache.advance(1)?.indices().to_vec1::<u32>()?, [2]);
    Ok(())
}

#[test]
fn what_the_host_changes_for_a_later_prompt_is_an_error_at_its_first_step() -> Result<()> {
    let device = gpu();
    let x = Tensor::new(&[1f32], &device)?;
    let adapters = [Tensor::new(&[2f32], &device)?, Tensor::new(&[3f32], &device)?];
    for (factor, adapter) in [(5., &adapters[0]), (1., &adapters[1])] {
        let cache = KvCache::new(1, (1, 1, 16, 2), DType::F32, &device)?;
        let settings = Arc::new(Mutex::new((1., adapters[0].clone())));
        let kept = (cache.clone(), settings.clone());
        let mut step = Graphed::builder(&device).build(move |x: &Tensor| {
            kept.0.advance(1)?;
            let (factor, adapter) = &*kept.1.lock().unwrap();
            (x * adapter)? * *factor
        })?;
        let prompt = || cache.reset().and_then(|()| cache.advance(2).map(drop));
        for checked_calls in [3, 4, 5] {
            prompt()?;
            for _ in 0..10 {
                assert_eq!(floats(&step.run(&x)?)?, [2.]);
            }
            assert_eq!(step.stats().checked_calls, checked_calls);
        }
        *settings.lock().unwrap() = (factor, adapter.clone());
        prompt()?;
        assert_fails(step.run(&x), &["output 0", "baked in"]);
        assert_eq!(cache.len(), 2);
    }
    Ok(())
}

#[test]
fn a_counter_within_the_step_is_an_error_with_and_without_checks() -> Result<()> {
    for (checked_calls, found_by) in [(3, "two eager runs"), (0, "two recordings")] {
        let count = Cell::new(2.);
        let step = move |x: &Tensor| x * count.replace(count.get() + 1.);
        assert_refused(checked_calls, step, &[found_by, "baked in"])?;
    }
    Ok(())
}

#[test]
fn random_numbers_are_an_error() -> Result<()> {
    assert_refused(3, |x| x.rand_like(0., 1.), &["`rand`"])
}

#[test]
fn reading_on_the_host_is_an_error() -> Result<()> {
    let step = |x: &Tensor| x / f64::from(x.sum_all()?.to_scalar::<f32>()?);
    assert_refused(3, step, &["reads a tensor on the host", "after `run`"])?;
    assert_refused(
        3,
        |x| x.neg().and_then(|y| x.device().synchronize().and_then(|()| y.neg())),
        &["waits for the device"],
    )
}

#[test]
fn an_upload_that_changes_or_is_large_is_an_error() -> Result<()> {
    let position = Cell::new(1.25f32);
    let step = move |x: &Tensor| {
        x.broadcast_add(&Tensor::new(position.replace(position.get() + 1.), x.device())?)
    };
    assert_refused(0, step, &["differs from run to run", "as an input"])?;
    assert_refused(3, |x| Tensor::new(&[1f32; 2048], x.device()), &["4 KiB", "before the step"])
}

#[test]
fn replacing_a_kept_tensor_is_an_error_with_and_without_checks() -> Result<()> {
    for checked_calls in [3, 0] {
        let kept = RefCell::new(None::<Tensor>);
        let grows = move |x: &Tensor| {
            let mut kept = kept.borrow_mut();
            let all = kept.as_ref().map_or_else(|| x.neg(), |kept| Tensor::cat(&[kept, x], 0))?;
            Ok(kept.insert(all).clone())
        };
        assert_refused(checked_calls, grows, &["`cat`", "KvCache"])?;

        let last = RefCell::new(None);
        let keeps = move |x: &Tensor| Ok(last.borrow_mut().insert(x.neg()?).clone());
        assert_refused(checked_calls, keeps, &["keeps a tensor that it has made", "in place"])?;
    }
    Ok(())
}

#[test]
fn a_device_that_cannot_be_captured_is_an_error() -> Result<()> {
    let _turn = gpu();
    let shared = Graphed::builder(&Device::new_cuda_with_stream(0)?).build(Tensor::neg);
    assert_fails(shared, &["share one stream", "`Device::new_cuda`"]);

    let device = Device::new_cuda(0)?;
    let mut negate = Graphed::builder(&device).build(Tensor::neg)?;
    let _second = device.as_cuda_device()?.cuda_stream().fork().w()?;
    assert_fails(negate.run(&Tensor::new(1f32, &device)?), &["second stream", "of its own"]);
    Ok(())
}

#[test]
fn tensors_of_another_device_are_errors() -> Result<()> {
    let device = gpu();
    let (x, elsewhere) = (Tensor::new(1f32, &device)?, Tensor::new(1f32, &Device::Cpu)?);
    let mut negate = Graphed::builder(&device).build(Tensor::neg)?;
    assert_fails(negate.run(&elsewhere), &["input 0", "Cpu", "to_device"]);
    assert_eq!(floats(&negate.run(&x)?)?, [-1.]);
    let with_state = Graphed::builder(&device).state([elsewhere]).build(Tensor::neg);
    assert_fails(with_state, &["state tensor 0", "Cpu"]);
    let mut leaves = Graphed::builder(&device).build(|x: &Tensor| x.to_device(&Device::Cpu))?;
    assert_fails(leaves.run(&x), &["output 0", "Cpu"]);
    Ok(())
}
