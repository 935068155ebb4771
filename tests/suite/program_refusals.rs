//! The programs and resumes that are refused.

use cuda_graph::{
    flow::{Label, Sequence, Status},
    *,
};
use cuda_suite::{Probe, Rig, refused, run};

fn program(t: &Rig, write: impl FnOnce(&mut Sequence) -> Result<()>) -> Result<Replay> {
    Replay::builder(&t.context).program(write)
}

#[test]
fn a_duplicate_label_or_one_in_a_parallel_branch_is_refused_and_leaves_the_program_as_it_was() {
    run(|t| {
        let (zero, state) = (t.word(0)?, t.word(0)?);
        let (probe, owner) = Probe::new();
        let mut replay = program(t, |p| {
            p.resume_point(Label(3))?;
            let duplicate = p.checkpoint(Label(4), &zero, |p| {
                p.run(t.kernels.fold(&state, 1).keep(owner))?;
                p.resume_point(Label(3))
            });
            refused(duplicate, ErrorKind::InvalidArgument, &["label 3", "already"]);
            let parallel = p.parallel(|all| {
                all.branch(|p| p.if_then(&zero, |p| p.checkpoint(Label(5), &zero, |_| Ok(()))))
            });
            refused(parallel, ErrorKind::InvalidArgument, &["label 5", "parallel branch"]);
            p.run(HostCall::new(|_| Ok(())))?;
            p.resume_point(Label(4))?;
            p.run(t.kernels.fold(&state, 2))
        })?;
        refused(
            replay.resume(Label(5), &t.stream),
            ErrorKind::NotFound,
            &["label 5", "no such label"],
        );
        assert_eq!(replay.resume(Label(3), &t.stream)?.wait()?.status()?, Status::Done);
        assert_eq!(state.to_vec()?, [2]);
        assert!(probe.is_released());
        let plain = Replay::builder(&t.context).build()?.resume(Label(0), &t.stream);
        refused(plain, ErrorKind::NotFound, &["no such label"]);
        Ok(())
    });
}

#[test]
fn a_condition_or_flag_is_one_element_in_the_programs_context() {
    run(|t| {
        let (foreign, two) =
            (Rig::foreign()?.word(0)?, DeviceBuffer::<u32>::zeroed(&t.context, 2)?);
        let words = [
            (foreign, ErrorKind::WrongContext, "a condition or flag"),
            (two.slice(..0)?, ErrorKind::InvalidArgument, "one element, not 0"),
            (two, ErrorKind::InvalidArgument, "one element, not 2"),
        ];
        for (word, kind, cause) in words {
            refused(
                program(t, |p| p.while_loop(&word, |_| Ok(()))),
                kind,
                &["`while_loop`", cause],
            );
            refused(program(t, |p| p.switch(&word, |_| Ok(()))), kind, &["`switch`", cause]);
            let checkpoint = program(t, |p| p.checkpoint(Label(2), &word, |_| Ok(())));
            refused(checkpoint, kind, &["checkpoint 2", cause]);

            let mut plan = Replay::builder(&t.context);
            let again = plan.parameter("again", t.word(0)?);
            let mut replay = plan.program(|p| p.do_while(again, |_| Ok(())))?;
            // SAFETY: the program has no kernel of the caller's.
            refused(unsafe { replay.rebind().set(again, word) }.apply(), kind, &["`again`", cause]);
            assert_eq!(replay.launch_with_outputs(&t.stream)?.wait()?.status()?, Status::Done);
            let stray = program(t, |p| p.do_while(again, |_| Ok(())));
            refused(stray, ErrorKind::WrongGraph, &["`again`", "another replay"]);
        }
        Ok(())
    });
}

#[test]
fn a_program_nests_64_deep_and_a_switch_has_4096_cases() {
    fn nest(p: &mut Sequence, one: &DeviceBuffer<u32>, work: &Launch, levels: usize) -> Result<()> {
        match levels {
            0 => p.run(work),
            _ => p.if_then(one, |p| nest(p, one, work, levels - 1)),
        }
    }
    run(|t| {
        let (one, state) = (t.word(1)?, t.word(0)?);
        let work = t.kernels.fold(&state, 5);
        program(t, |p| nest(p, &one, &work, 64))?.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [5]);
        for levels in [65, usize::MAX] {
            refused(
                program(t, |p| nest(p, &one, &work, levels)),
                ErrorKind::InvalidArgument,
                &["64 deep"],
            );
        }
        let cases = |count| {
            program(t, |p| {
                p.switch(&one, |all| (0..count).try_for_each(|_| all.branch(|_| Ok(()))))
            })
        };
        cases(4096)?;
        for count in [4097, usize::MAX] {
            refused(cases(count), ErrorKind::InvalidArgument, &["up to 4096 cases"]);
        }
        Ok(())
    });
}

#[test]
fn a_callback_an_event_or_an_allocation_is_refused_wherever_it_could_be_skipped_or_repeated() {
    type Step<'a> = &'a dyn Fn(&mut Sequence) -> Result<()>;
    run(|t| {
        let (zero, event, (probe, owner)) = (t.word(0)?, Event::new(&t.context)?, Probe::new());
        let call = HostCall::new(|_| Ok(())).label("culprit").keep(owner);
        let steps: [Step; 3] =
            [&|p| p.run(&call), &|p| p.run(EventRecord::new(&event).label("culprit")), &|p| {
                p.capture("block", |c, _| {
                    Ok(c.stream().submit(HostCall::new(|_| Ok(())).label("culprit"))?)
                })
            }];
        let case =
            if t.has_cuda(sys::Version::new(12, 8)) { "`switch/case 0`" } else { "`case 0/then`" };
        // An operation is refused at once, and a closure's work when the graph is built.
        for (step, is_late) in steps.into_iter().zip([false, false, true]) {
            let places: [(Step, _); 4] = [
                (
                    &|p| p.do_while(&zero, |p| p.if_else(&zero, |_| Ok(()), step)),
                    ["`do_while` > `if`", "`do_while/body` > `else/then`"],
                ),
                (&|p| p.switch(&zero, |all| all.branch(step)), ["`switch`", case]),
                (
                    &|p| p.checkpoint(Label(1), &zero, step),
                    ["`checkpoint 1`", "`checkpoint 1/then`"],
                ),
                (
                    &|p| p.checkpoint(Label(1), &zero, |_| Ok(())).and(step(p)),
                    ["`after checkpoint 1`", "`after checkpoint 1/then`"],
                ),
            ];
            for (place, path) in places {
                let phrases = ["`culprit`", path[usize::from(is_late)], "exactly once"];
                refused(program(t, place), ErrorKind::Unsupported, &phrases);
            }
        }
        drop(call);
        probe.await_release();

        let driver = t.context.handle().driver().clone();
        let child = t.graph_of(Operation::empty())?.0;
        let allocating = move |capture: &Capture, _: &Values| {
            // With that it is not imported.
            capture.embed(&child)?;
            let mut address = 0;
            // SAFETY: the memory is the capture's own, and nothing uses it.
            unsafe {
                capture.foreign(|work| {
                    driver.cuMemAllocAsync(&mut address, 4, work.stream())?;
                    Ok(driver.cuMemFreeAsync(address, work.stream())?)
                })
            }?;
            Ok(())
        };
        let looped = program(t, |p| p.do_while(&zero, |p| p.capture("gemm", allocating)));
        refused(
            looped,
            ErrorKind::Unsupported,
            &["`gemm`", "do_while/body", "an allocation", "memory that lasts"],
        );
        Ok(())
    });
}
