//! A step that runs eagerly behaves as a replayed one does.

use std::cell::RefCell;

use candle_core::{DType, Device::Cpu, Result, Tensor, bail};
use cuda_graph_candle::{Graphed, KvCache};

use crate::assert_fails;

#[test]
fn an_output_that_is_the_state_or_the_input_is_a_copy() -> Result<()> {
    let total = Tensor::zeros(2, DType::F32, &Cpu)?;
    let mut add = Graphed::builder(&Cpu).state([total.clone()]).build(move |x: &Tensor| {
        total.slice_set(&(&total + x)?, 0, 0)?;
        Ok([total.clone(), x.clone()])
    })?;
    let x = Tensor::new(&[1f32, 2.], &Cpu)?;
    let ([first, input], [second, _]) = (add.run(&x)?, add.run(&x)?);
    x.zero_set()?;
    assert_eq!(
        Tensor::cat(&[first, second, input], 0)?.to_vec1::<f32>()?,
        [1., 2., 2., 4., 1., 2.]
    );
    assert_eq!((add.stats().calls, add.stats().builds), (2, 0));
    assert!(add.explain()?.contains("eagerly"));
    Ok(())
}

#[test]
fn nested_strided_and_empty_tensors_pass_through() -> Result<()> {
    let mut swap = Graphed::builder(&Cpu).build(|(one, many): &(Tensor, Vec<Tensor>)| {
        assert!(one.is_contiguous());
        Ok((many.clone(), (), one.t()?))
    })?;
    let matrix = Tensor::new(&[[1u32, 2], [3, 4]], &Cpu)?;
    let many = vec![Tensor::zeros((0, 3), DType::F32, &Cpu)?, Tensor::new(7i64, &Cpu)?];
    let (many, (), one) = swap.run(&(matrix.t()?, many))?;
    assert_eq!(one.to_vec2::<u32>()?, [[1, 2], [3, 4]]);
    assert_eq!((many[0].dims(), many[1].to_scalar::<i64>()?), (&[0, 3][..], 7));
    Ok(())
}

#[test]
fn an_error_leaves_the_state_and_the_cache_as_they_were() -> Result<()> {
    let (last, cache) =
        (Tensor::zeros(1, DType::F32, &Cpu)?, KvCache::new(1, (1, 1, 3, 1), DType::F32, &Cpu)?);
    let kept = (last.clone(), cache.clone());
    let mut step = Graphed::builder(&Cpu).state([last.clone()]).build(move |x: &Tensor| {
        let row = x.reshape((1, 1, 1, 1))?;
        kept.0.slice_set(x, 0, 0)?;
        let (keys, _) = kept.1.advance(1)?.append(0, &row, &row)?;
        if x.to_vec1::<f32>()?[0] < 0. {
            bail!("negative");
        }
        keys.flatten_all()
    })?;
    step.run(&Tensor::new(&[1f32], &Cpu)?)?;
    assert_fails(step.run(&Tensor::new(&[-1f32], &Cpu)?), &["negative"]);
    assert_eq!((last.to_vec1::<f32>()?, cache.len()), (vec![1.], 1));
    assert_eq!(step.run(&Tensor::new(&[2f32], &Cpu)?)?.to_vec1::<f32>()?, [1., 2., 0.]);
    Ok(())
}

#[test]
fn a_step_cannot_use_a_caches_length_on_the_host() -> Result<()> {
    let cache = KvCache::new(1, (1, 1, 3, 1), DType::F32, &Cpu)?;
    let (asked, reset) = (cache.clone(), cache.clone());
    let mut asks = Graphed::builder(&Cpu).build(move |x: &Tensor| x * asked.len() as f64)?;
    assert_fails(asks.run(&Tensor::new(1f32, &Cpu)?), &["length", "Positions"]);
    let mut resets = Graphed::builder(&Cpu).build(move |(): &()| reset.reset())?;
    assert_fails(resets.run(&()), &["within a step"]);
    cache.reset()
}

#[test]
fn steps_do_not_nest() -> Result<()> {
    let inner = RefCell::new(Graphed::builder(&Cpu).build(Tensor::neg)?);
    let mut outer = Graphed::builder(&Cpu).build(move |x| inner.borrow_mut().run(x))?;
    assert_fails(outer.run(&Tensor::new(1f32, &Cpu)?), &["within the step of another"]);
    Ok(())
}

#[test]
fn strided_state_is_refused() -> Result<()> {
    let state = Tensor::zeros((2, 2), DType::F32, &Cpu)?.t()?;
    let built = Graphed::builder(&Cpu).state([state]).build(Tensor::neg);
    assert_fails(built, &["state tensor 0", "not contiguous"]);
    Ok(())
}

#[test]
fn a_step_that_panics_leaves_its_thread_usable() -> Result<()> {
    let mut step = Graphed::builder(&Cpu).build(|x: &Tensor| {
        assert_eq!(x.rank(), 0);
        x.neg()
    })?;
    let (vector, scalar) = (Tensor::new(&[1f32], &Cpu)?, Tensor::new(1f32, &Cpu)?);
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| step.run(&vector))).is_err());
    assert_eq!(step.run(&scalar)?.to_scalar::<f32>()?, -1.);
    Ok(())
}
