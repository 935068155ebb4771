//! Compares runs of a step bit for bit, to find what a graph would bake in.

use candle_core::{Result, Tensor};

use crate::{
    kv_cache::Advance,
    step::{Step, Undo},
    tensors::{Signature, Tensors, duplicate, flatten},
};

/// The causes of a step that does other work from one run to the next, and their remedies.
pub(crate) const BAKED_IN: &str = "a graph repeats the work of one run, so a position or scalar from the host is \
    baked in: an offset of `narrow` or `slice_set`, a factor of `affine`, the seed of `rand`. Keep a position on \
    the device, with `KvCache::advance` and its `Positions`, and pass any other value that changes as an input tensor";

pub(crate) const KEPT_TENSORS: &str = "A tensor that the step keeps must not be replaced, as a cache that grows \
    with `cat` is: use a `KvCache`, or write the tensor in place and declare it with `state`";

const IRREPRODUCIBLE: &str = "If the step's kernels are not reproducible to the bit, as with atomic additions, \
    build it with `checked_calls(0)`";

/// All that one run has given and written.
struct Effects {
    signature: Signature,
    advances: Vec<Advance>,
    /// Each tensor's bytes, with its name in an error.
    contents: Vec<(String, Vec<u8>)>,
}

impl Effects {
    fn of(output: &impl Tensors, state: &[Tensor], undo: &Undo<'_>) -> Result<Self> {
        let mut contents = Vec::new();
        let mut note = |name: String, tensor: &Tensor| {
            let mut bytes = Vec::new();
            if tensor.elem_count() > 0 {
                // candle would download all that the tensor is a view of.
                duplicate(tensor)?.write_bytes(&mut bytes)?;
            }
            contents.push((name, bytes));
            Ok::<_, candle_core::Error>(())
        };
        for (index, tensor) in flatten(output).into_iter().enumerate() {
            note(format!("output {index}"), tensor)?;
        }
        for (index, tensor) in state.iter().enumerate() {
            note(format!("state tensor {index}"), tensor)?;
        }
        for advance in &undo.advances {
            advance.written()?.iter().try_for_each(|rows| note("a KvCache".into(), rows))?;
        }
        Ok(Self { signature: Signature::of(output), advances: undo.advances.clone(), contents })
    }

    /// Names the first thing that differs.
    fn difference(&self, other: &Self) -> Option<String> {
        if self.signature != other.signature {
            return Some(format!(
                "the output's shape ({} and {})",
                self.signature, other.signature
            ));
        }
        if self.advances != other.advances {
            return Some("the tokens that they add to a KvCache".into());
        }
        let mut pairs = self.contents.iter().zip(&other.contents);
        pairs.find(|(ours, theirs)| ours != theirs).map(|((name, _), _)| name.clone())
    }
}

/// Runs the step eagerly, and then `again` from the same state. `runs` names the two in an error.
fn compare<I: Tensors, O: Tensors>(
    step: &Step<I, O>,
    input: &I,
    undo: &mut Undo<'_>,
    runs: &str,
    again: impl FnOnce(&mut Undo<'_>) -> Result<O>,
) -> Result<O> {
    let expected = Effects::of(&step.run_eagerly(input, undo)?, &step.state, undo)?;
    undo.rewind()?;
    let output = again(undo)?;
    match expected.difference(&Effects::of(&output, &step.state, undo)?) {
        None => Ok(output),
        Some(difference) => Err(step.refuse(format_args!(
            "{runs} from the same input and state differ in {difference}; {BAKED_IN}. {KEPT_TENSORS}. \
             {IRREPRODUCIBLE}"
        ))),
    }
}

/// Runs the step eagerly and undoes that. Returns its output.
///
/// If it `is_checked`, it runs twice. That finds most steps that replace a tensor before a capture
/// could leave them with one that has no memory.
pub(crate) fn warm_up<I: Tensors, O: Tensors>(
    step: &Step<I, O>,
    input: &I,
    is_checked: bool,
) -> Result<O> {
    step.attempt(|undo| {
        let run = |undo: &mut Undo<'_>| step.run_eagerly(input, undo);
        let output =
            if is_checked { compare(step, input, undo, "two eager runs", run) } else { run(undo) }?;
        undo.rewind().map(|()| output)
    })
}

/// One call by `replay`, which must do what an eager run does.
pub(crate) fn checked_call<I: Tensors, O: Tensors>(
    step: &Step<I, O>,
    input: &I,
    replay: impl FnOnce(&mut Undo<'_>) -> Result<O>,
) -> Result<O> {
    step.attempt(|undo| compare(step, input, undo, "an eager run and a replay", replay))
}

#[cfg(test)]
mod tests {
    use std::{
        cell::RefCell,
        sync::{
            Arc,
            atomic::{AtomicUsize, Ordering::Relaxed},
        },
    };

    use candle_core::{DType, Device::Cpu};

    use super::*;
    use crate::KvCache;

    type Unary = Step<Tensor, Tensor>;

    fn step(
        state: &[&Tensor],
        closure: impl Fn(&Tensor) -> Result<Tensor> + Send + 'static,
    ) -> Result<Unary> {
        Step::new(Cpu, state.iter().copied().cloned().collect(), Box::new(closure))
    }

    /// `replay` stands for the graph: another step, which does the work that was recorded.
    fn check(eager: &Unary, replay: &Unary, input: &Tensor) -> Result<Tensor> {
        checked_call(eager, input, |undo| replay.run_eagerly(input, undo))
    }

    #[test]
    fn a_warm_up_leaves_no_trace_and_a_checked_call_counts_once() -> Result<()> {
        let (sum, one) = (Tensor::new(&[5f32], &Cpu)?, Tensor::new(&[1f32], &Cpu)?);
        let (kept, cache) = (sum.clone(), KvCache::new(1, (1, 1, 4, 1), DType::F32, &Cpu)?);
        let advanced = cache.clone();
        let add = step(&[&sum], move |x| {
            advanced.advance(1)?;
            kept.slice_set(&(&kept + x)?, 0, 0).map(|()| kept.clone())
        })?;
        assert_eq!(warm_up(&add, &one, true)?.to_vec1::<f32>()?, [6.]);
        assert_eq!((sum.to_vec1::<f32>()?, cache.len()), (vec![5.], 0));
        assert_eq!(check(&add, &add, &one)?.to_vec1::<f32>()?, [6.]);
        assert_eq!((sum.to_vec1::<f32>()?, cache.len()), (vec![6.], 1));
        Ok(())
    }

    #[test]
    fn a_position_that_changes_between_calls_is_refused_for_good() -> Result<()> {
        let (rows, one) = (Tensor::zeros(3, DType::F32, &Cpu)?, Tensor::new(&[1f32], &Cpu)?);
        let write_at = |position: Arc<AtomicUsize>| {
            let kept = rows.clone();
            step(&[&rows], move |x| {
                kept.slice_set(x, 0, position.load(Relaxed)).map(|()| x.clone())
            })
        };
        let position = Arc::new(AtomicUsize::new(0));
        let (eager, replay) = (write_at(position.clone())?, write_at(Arc::default())?);
        check(&eager, &replay, &one)?;
        for now in [1, 0] {
            position.store(now, Relaxed);
            let error = check(&eager, &replay, &one).unwrap_err().to_string();
            assert!(error.contains("state tensor 0") && error.contains("slice_set"), "{error}");
            assert_eq!(rows.to_vec1::<f32>()?, [1., 0., 0.]);
        }
        Ok(())
    }

    #[test]
    fn rows_of_a_cache_are_compared_and_cleared() -> Result<()> {
        let cache = KvCache::new(1, (1, 1, 2, 1), DType::F32, &Cpu)?;
        let append = |factor: f64| {
            let cache = cache.clone();
            step(&[], move |x| cache.advance(1)?.append(0, x, &(x * factor)?).map(|_| x.clone()))
        };
        let x = Tensor::ones((1, 1, 1, 1), DType::F32, &Cpu)?;
        let error = check(&append(2.)?, &append(3.)?, &x).unwrap_err().to_string();
        assert!(error.contains("differ in a KvCache"), "{error}");
        assert_eq!(cache.advance(1)?.indices().to_vec1::<u32>()?, [0]);
        Ok(())
    }

    #[test]
    fn a_growing_cache_fails_the_warm_up_unless_that_is_unchecked() -> Result<()> {
        let x = Tensor::new(&[1f32], &Cpu)?;
        let growing = || {
            let kept = RefCell::new(x.clone());
            step(&[], move |x| {
                let all = Tensor::cat(&[&*kept.borrow(), x], 0)?;
                kept.replace(all.clone());
                Ok(all)
            })
        };
        let error = warm_up(&growing()?, &x, true).unwrap_err().to_string();
        assert!(error.contains("(f32[2]) and (f32[3])") && error.contains("`cat`"), "{error}");
        assert_eq!(warm_up(&growing()?, &x, false)?.dims(), [2]);
        Ok(())
    }

    #[test]
    fn equal_bits_count_and_not_equal_numbers() -> Result<()> {
        let (same, negated) = (step(&[], |x| Ok(x.clone()))?, step(&[], Tensor::neg)?);
        check(&same, &same, &Tensor::new(&[f32::NAN], &Cpu)?)?;
        assert!(check(&same, &negated, &Tensor::new(&[0f32], &Cpu)?).is_err());
        Ok(())
    }
}
