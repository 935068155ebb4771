//! When, and on which thread, what an imported block has used is released.

use std::sync::{Arc, Mutex};

use cuda_graph::{
    blocks::{KernelCatalog, KernelKind},
    *,
};
use cuda_suite::{Library, Probe, run, tensor};

#[test]
fn the_owners_of_a_replaced_recording_are_dropped_by_the_cleanup_thread() {
    run(|t| {
        let (mut plan, next) = (Replay::builder(&t.context), Arc::new(Mutex::new(None::<Owner>)));
        let (round, fold) = (plan.parameter("round", 0u32), t.kernels.fold(&t.word(0)?, 1));
        let shared = next.clone();
        let record = move |capture: &Capture, v: &Values| {
            let (_, owner) = (v.get(round)?, shared.lock().unwrap().take());
            // So many take long enough to drop for the cleanup thread to get ahead.
            (0..300).try_for_each(|_| capture.stream().submit(fold.clone()))?;
            Ok(capture.stream().submit(owner.into_iter().fold(fold.clone(), Launch::keep))?)
        };
        plan.capture("block", record, &[]);
        let (mut replay, mut before) = (plan.build()?, None);
        for number in 1..=20 {
            let (probe, owner) = Probe::new();
            *next.lock().unwrap() = Some(owner);
            // SAFETY: the kernel does not depend on it.
            unsafe { replay.rebind().set(round, number) }.apply()?;
            probe.assert_held();
            before.replace(probe).inspect(Probe::assert_cleaned_up);
        }
        drop(replay);
        before.unwrap().assert_cleaned_up();
        Ok(())
    });
}

#[test]
fn a_catalog_is_dropped_as_a_kept_object_is() {
    run(|t| {
        let (library, word) = (Library::load(&t.context)?, t.word(1)?);
        let ((probe, owner), (kept, object)) = (Probe::new(), Probe::new());
        let catalog = KernelCatalog::new(move |_, _| {
            let _held = &owner;
            KernelKind::Direct
        });
        let (graph, ()) = Graph::capture(&t.context, |capture| {
            // SAFETY: the word is declared, and `mix` touches only its tensors.
            unsafe {
                library.record(capture, Some(&catalog), |calls, work| {
                    work.writes(&word).keep(object);
                    Ok(calls.mix(tensor(&word), tensor(&word), 3, 0)?)
                })
            }
        })?;
        drop(catalog);
        drop(graph);
        assert_eq!(probe.await_release(), kept.await_release());
        Ok(())
    });
}

#[test]
fn a_module_that_is_not_kept_can_go_once_its_launches_have_ended() {
    run(|t| {
        let (library, word) =
            (Module::from_ptx_unchanged(&t.context, cuda_suite::PTX)?, t.word(1)?);
        let (raw, zero) =
            (library.handle().function("count_down")?.as_raw().expose_provenance(), t.word(0)?);
        let (driver, target) = (t.context.handle().driver().clone(), word.clone());
        let record = move |capture: &Capture, _: &Values| {
            let (kernel, mut address) =
                (std::ptr::with_exposed_provenance_mut(raw), target.address());
            let (args, extra) = (&mut [(&raw mut address).cast()], std::ptr::null_mut());
            // SAFETY: the word is declared, and the module outlives the one launch.
            unsafe {
                capture.foreign(|work| {
                    Ok(driver.cuLaunchKernel(
                        kernel,
                        1,
                        1,
                        1,
                        1,
                        1,
                        1,
                        0,
                        work.writes(&target).stream(),
                        args.as_mut_ptr(),
                        extra,
                    )?)
                })
            }?;
            Ok(())
        };
        // With a loop, its executable is emptied and not destroyed.
        let mut replay = Replay::builder(&t.context)
            .program(|p| p.do_while(&zero, |p| p.capture("theirs", record)))?;
        replay.launch(&t.stream)?;
        assert_eq!(word.to_vec()?, [0]);
        drop(library);
        t.context.trim()?;
        drop(replay);
        Ok(())
    });
}
