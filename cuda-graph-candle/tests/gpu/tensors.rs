//! Inputs, outputs and state, and tensors that go away between calls.

use std::sync::{Arc, Mutex};

use candle_core::{DType, Result, Tensor};
use cuda_graph_candle::{Graphed, KvCache};

use crate::{floats, gpu};

#[test]
fn state_advances_once_a_call_and_held_outputs_stay_valid() -> Result<()> {
    let device = gpu();
    for checked_calls in [0, 3] {
        let total = Tensor::zeros(2, DType::F32, &device)?;
        let builder = Graphed::builder(&device).state([total.clone()]).checked_calls(checked_calls);
        let mut add = builder.build(move |x: &Tensor| {
            total.slice_set(&(&total + x)?, 0, 0)?;
            Ok([total.clone(), x.clone()])
        })?;
        let x = Tensor::new(&[1f32, 2.], &device)?;
        let held = (0..8).map(|_| add.run(&x)).collect::<Result<Vec<_>>>()?;
        assert_eq!(add.stats().checked_calls, checked_calls as u64);
        drop(add);
        for (call, [total, input]) in (1u8..).map(f32::from).zip(held) {
            assert_eq!((floats(&total)?, floats(&input)?), (vec![call, 2. * call], vec![1., 2.]));
        }
    }
    Ok(())
}

#[test]
fn strided_empty_scalar_and_integer_tensors_pass_through() -> Result<()> {
    let device = gpu();
    let mut swap = Graphed::builder(&device)
        .build(|(one, many): &(Tensor, Vec<Tensor>)| Ok((many.clone(), one.t()?)))?;
    for call in 0..5 {
        let matrix = Tensor::new(&[[call, 2u32], [3, 4]], &device)?;
        let integers = Tensor::new(&[9, call as i32, -1], &device)?.narrow(0, 1, 2)?;
        let empty = Tensor::zeros((0, 3), DType::F32, &device)?;
        let (many, one) =
            swap.run(&(matrix.t()?, vec![empty, Tensor::new(call, &device)?, integers]))?;
        assert_eq!(one.to_vec2::<u32>()?, [[call, 2], [3, 4]]);
        assert_eq!((many[0].dims(), many[1].to_scalar::<u32>()?), (&[0, 3][..], call));
        assert_eq!(many[2].to_vec1::<i32>()?, [call as i32, -1]);
    }
    assert_eq!(swap.stats().builds, 1);
    Ok(())
}

#[test]
fn a_step_without_work_runs() -> Result<()> {
    let device = gpu();
    let mut same = Graphed::builder(&device).build(|x: &Tensor| Ok(x.clone()))?;
    for _ in 0..5 {
        assert_eq!(same.run(&Tensor::zeros((2, 0), DType::F32, &device)?)?.dims(), [2, 0]);
    }
    Ok(())
}

#[test]
fn a_weight_that_is_replaced_between_calls_gets_a_new_graph() -> Result<()> {
    let device = gpu();
    let x = Tensor::new(&[1f32, 2.], &device)?;
    let weight = Arc::new(Mutex::new(x.zeros_like()?));
    let kept = weight.clone();
    let mut scale =
        Graphed::builder(&device).build(move |x: &Tensor| x * &*kept.lock().unwrap())?;
    for factor in [2f32, 3., 4.] {
        // The second tensor can get the address of the one that the graph uses.
        for value in [0., factor] {
            *weight.lock().unwrap() = Tensor::new(&[value; 2], &device)?;
        }
        for _ in 0..5 {
            assert_eq!(floats(&scale.run(&x)?)?, [factor, 2. * factor]);
        }
    }
    assert_eq!(scale.stats().builds, 3);
    Ok(())
}

#[test]
fn a_cache_that_is_replaced_between_calls_gets_a_new_graph() -> Result<()> {
    let device = gpu();
    let new_cache = || KvCache::new(1, (1, 1, 8, 2), DType::F32, &device);
    let cache = Arc::new(Mutex::new(new_cache()?));
    let kept = cache.clone();
    let mut step = Graphed::builder(&device)
        .build(move |(): &()| Ok(kept.lock().unwrap().advance(1)?.indices().clone()))?;
    for _ in 0..2 {
        for position in 0..6 {
            assert_eq!(step.run(&())?.to_vec1::<u32>()?, [position]);
        }
        assert_eq!(cache.lock().unwrap().len(), 6);
        *cache.lock().unwrap() = new_cache()?;
    }
    assert_eq!(step.stats().builds, 2);
    Ok(())
}
