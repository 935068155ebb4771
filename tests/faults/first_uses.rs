//! Each driver call fails in turn in what a context does only once, so each attempt has a new simulator.

use cuda_graph::{
    transfer::{convert, copy},
    *,
};
use cuda_sim::Options;
use cuda_suite::{Rig, on_sim};

use crate::{FAILURE, fail_each_call};

#[test]
fn opening_a_context() {
    fail_each_call(|arm, struck| {
        let sim = cuda_suite::simulator(Options::default());
        arm(&sim);
        let opened = Context::with_driver(sim.driver(), 0);
        assert!(struck(&sim) || opened.is_ok());
        let context = opened.or_else(|_| Context::with_driver(sim.driver(), 0))?;
        let (wide, stream) = (DeviceBuffer::zeroed(&context, 1)?, Stream::new(&context)?);
        stream.submit(Fill::new(&wide, 7u64)?)?;
        assert_eq!(wide.to_vec()?, [7]);
        drop((wide, stream, context));
        cuda_suite::await_nothing_left(&sim);
        Ok(())
    })
    .unwrap();
}

#[test]
fn loading_the_kernels_of_copies() {
    fail_each_call(|arm, struck| {
        on_sim(Options::default(), |t, sim| {
            arm(sim);
            let loaded = transfer::load_kernels(&t.context);
            assert!(struck(sim) || loaded.is_ok());
            let word = t.word(0)?;
            copy(convert(&DeviceBuffer::from_slice(&t.context, &[8u8])?), &word, None)?;
            assert_eq!(word.to_vec()?, [8]);
            Ok(())
        });
        Ok(())
    })
    .unwrap();
}

type Calls<'a> = &'a mut dyn FnMut() -> Result<()>;

/// `work` makes its word 1, and has the function that it is given make the calls that can fail. It must work afterwards.
fn first_use(
    work: impl Fn(&Rig, &DeviceBuffer<u32>, &dyn Fn(Calls<'_>) -> Result<()>) -> Result<()>,
) {
    fail_each_call(|arm, struck| {
        on_sim(Options::default(), |t, sim| {
            let outcome = work(t, &t.word(0)?, &|calls| {
                arm(sim);
                let outcome = calls();
                assert!(struck(sim) || outcome.is_ok());
                outcome
            });
            assert!(outcome.err().is_none_or(|error| error.code() == Some(FAILURE)));
            let word = t.word(0)?;
            work(t, &word, &|calls| calls())?;
            assert_eq!(word.to_vec()?, [1]);
            Ok(())
        });
        Ok(())
    })
    .unwrap();
}

#[test]
fn giving_a_twin_its_settings() {
    first_use(|t, word, failing| {
        failing(&mut || t.program_of([t.kernels.fold(word, 1).into()])?.launch(&t.stream))
    });
}

#[test]
fn loading_the_kernels_for_debugging() {
    first_use(|t, word, failing| {
        let mut replay = t.program_of([t.kernels.fold(word, 1).into()])?;
        failing(&mut || replay.set_checking(debug::Checking::Faults))?;
        replay.launch(&t.stream)
    });
}

#[test]
fn making_the_staging_ring() {
    let ones = vec![1; 1 << 18];
    first_use(|t, word, failing| {
        failing(&mut || {
            copy(&DeviceBuffer::from_slice(&t.context, &ones)?.slice(ones.len() - 1..)?, word, None)
        })
    });
}
