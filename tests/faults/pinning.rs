//! The end of a scope of pinned memory, when the driver or the device fails.

use cuda_graph::{
    ErrorKind,
    handles::{AccessMode, HostEffects, ScopedPin},
    sys::CUresult,
    transfer::{copy, pin_scope},
};
use cuda_sim::Options;
use cuda_suite::{Rig, on_sim, refused, simulator};

use crate::{FAILURE, fail_each_call};

#[test]
fn a_scope_waits_for_its_copies_itself_and_so_stalls_nobody() {
    on_sim(Options::default(), |t, sim| {
        let (word, mut host) = (t.word(7)?, [0u32]);
        t.gate()?.open_during(|| {
            pin_scope(&t.context, |scope| Ok(copy(&word, scope.pin(&mut host)?, Some(&t.stream))?))
        })?;
        assert_eq!((host, sim.stalls()), ([7], vec![]));
        Ok(())
    });
}

#[test]
fn whichever_call_fails_a_scope_leaves_nothing_pinned_or_under_way() {
    on_sim(Options::default(), |t, sim| {
        let word = t.word(7)?;
        let pinned = || sim.live_objects().iter().filter(|&&kind| kind == "pinned memory").count();
        let before = pinned();
        fail_each_call(|arm, struck| {
            let (mut host, mut is_queued) = ([0u32], false);
            arm(sim);
            let outcome = pin_scope(&t.context, |scope| {
                copy(&word, scope.pin(&mut host)?, Some(&t.stream))?;
                is_queued = true;
                Ok(())
            });
            assert!(struck(sim) || outcome.is_ok());
            assert_eq!(
                outcome.err().map(|error| error.code()),
                (!is_queued).then_some(Some(FAILURE))
            );
            assert!(host == [7] || !is_queued);
            assert_eq!(pinned(), before);
            Ok(())
        })
    });
}

#[test]
fn a_device_fault_is_reported_by_the_end_of_a_scope() {
    let sim = simulator(Options::default());
    let t = Rig::new(&cuda_graph::Context::with_driver(sim.driver(), 0).unwrap()).unwrap();
    let (word, mut host) = (t.word(7).unwrap(), [0u32]);
    let outcome = pin_scope(&t.context, |scope| {
        copy(&word, scope.pin(&mut host)?, Some(&t.stream))?;
        sim.fail_next("cuMemHostUnregister", CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
        Ok(())
    });
    refused(outcome, ErrorKind::DeviceFault, &["end a scope"]);
}

#[test]
fn work_that_outlasts_a_scope_is_refused() {
    on_sim(Options::default(), |t, _| {
        let mut host = [0u8; 4];
        // SAFETY: the pin ends before the array does.
        let pin = unsafe {
            ScopedPin::new(t.context.handle(), host.as_mut_ptr().cast(), 4, AccessMode::Write)
        }?;
        let memory = pin.memory().clone();
        let effects = HostEffects::of_accesses(vec![memory.access(0..4, AccessMode::Read)?], None);
        ScopedPin::end(vec![pin])?;
        // SAFETY: it queues nothing.
        let submitted = unsafe { t.stream.handle().submit([], &[effects], |_, _| Ok(())) };
        for outcome in [submitted, memory.read::<u8>(0..4).map(drop)] {
            refused(outcome, ErrorKind::InvalidArgument, &["a scope that has ended"]);
        }
        Ok(())
    });
}
