//! Blocks that cannot be imported, and what a replay says of its blocks.

use std::sync::{
    Mutex,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use cuda_graph::{
    blocks::NotImported,
    sys::{CUgraphConditionalNodeType as Kind, Version},
    *,
};
use cuda_suite::{Library, Rig, assert_says, folded, mixed, refused, run, run_from, tensor};

fn reason(replay: &Replay) -> Option<NotImported> {
    replay.blocks().pop().and_then(|block| block.not_imported)
}

#[test]
fn a_block_that_hides_a_pointer_in_memory_is_not_moved_and_the_report_says_why() {
    run_from(Version::new(12, 9), |t| {
        let (library, out, zero) = (Library::load(&t.context)?, t.word(0)?, t.word(0)?);
        let (target, table) = (out.clone(), PinnedBuffer::<u64>::zeroed(&t.context, 1)?);
        let record = move |capture: &Capture, _: &Values| {
            // SAFETY: the table and the result are declared, no launch is in flight, and the table points to the
            // work's own memory.
            unsafe {
                library.record(capture, Some(&Library::ptx()), |calls, work| {
                    let hidden = calls.mixed(1, (0, 0), 9)?;
                    work.writes(&target).reads(&table);
                    std::ptr::with_exposed_provenance_mut::<u64>(table.address() as usize)
                        .write(hidden.0);
                    Ok(calls.follow(table.address(), tensor(&target)).and(calls.free(hidden))?)
                })
            }
        };
        let mut replay =
            Replay::builder(&t.context).program(|p| p.capture("batched", record.clone()))?;
        replay.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, [9]);
        assert!(matches!(reason(&replay), Some(NotImported::HiddenPointers(_))));
        let why = "node 2 (kernel `follow`) runs while one of 4 bytes exists";
        assert_says(
            &replay,
            &["import: 0 of 1 block", "s0 \"batched\": it may hide a pointer", why],
        );

        let looped = Replay::builder(&t.context)
            .program(|p| p.do_while(&zero, |p| p.capture("batched", record)));
        refused(
            looped,
            ErrorKind::Unsupported,
            &["`batched`", "an allocation", why, "`KernelCatalog`"],
        );
        Ok(())
    });
}

#[test]
fn a_block_whose_unknown_kernel_could_find_a_table_of_pointers_is_recorded_once_and_not_moved() {
    run_from(Version::new(12, 9), |t| {
        for (is_uploaded, why) in
            [(true, "follows an upload"), (false, "is given memory of the host")]
        {
            let (library, out, recordings) =
                (Library::load(&t.context)?, t.word(0)?, AtomicU32::new(0));
            let (target, table) = (out.clone(), PinnedBuffer::<u64>::zeroed(&t.context, 1)?);
            let record = move |capture: &Capture, _: &Values| {
                assert_eq!(recordings.fetch_add(1, SeqCst), 0);
                // SAFETY: as above.
                unsafe {
                    library.record(capture, None, |calls, work| {
                        work.writes(&target).reads(&table);
                        let (start, _) = calls.mixed(4, (0, 0), 7)?;
                        std::ptr::with_exposed_provenance_mut::<u64>(table.address() as usize)
                            .write(start + 8);
                        if is_uploaded {
                            calls.copy((start, 2), (table.address(), 2))?;
                        }
                        calls.follow(
                            if is_uploaded { start } else { table.address() },
                            (start + 12, 1),
                        )?;
                        Ok(calls
                            .copy(tensor(&target), (start + 12, 1))
                            .and(calls.free((start, 4)))?)
                    })
                }
            };
            let mut replay =
                Replay::builder(&t.context).program(|p| p.capture("batched", record))?;
            replay.launch(&t.stream)?;
            assert_eq!(out.to_vec()?, [9]);
            assert_says(&replay, &["it may hide a pointer", why]);
        }
        Ok(())
    });
}

#[test]
fn work_that_a_library_queues_only_the_first_time_still_runs() {
    run_from(Version::new(12, 9), |t| {
        let (library, out, recordings) =
            (Library::load(&t.context)?, t.word(0)?, AtomicU32::new(0));
        let target = out.clone();
        // SAFETY: the buffer is declared.
        let record = move |capture: &Capture, _: &Values| unsafe {
            library.record(capture, None, |calls, work| {
                work.writes(&target);
                if recordings.fetch_add(1, SeqCst) == 0 {
                    calls.fill(tensor(&target), 42)?;
                }
                Ok(calls.free(calls.allocate(1)?)?)
            })
        };
        let mut replay = Replay::builder(&t.context).program(|p| p.capture("lazy", record))?;
        replay.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, [42]);
        assert_says(&replay, &["one has 3 nodes and the next 2"]);
        Ok(())
    });
}

#[test]
fn a_block_whose_recordings_differ_is_not_moved() {
    run_from(Version::new(12, 9), |t| {
        for (catalog, is_known) in [(Some(Library::ptx()), true), (None, false)] {
            let (library, out, position) =
                (Library::load(&t.context)?, t.word(0)?, AtomicU32::new(1));
            let (mut plan, target) = (Replay::builder(&t.context), out.clone());
            let record = move |capture: &Capture, _: &Values| {
                // SAFETY: the closure holds the buffer, and `mix` writes only its first tensor.
                unsafe {
                    library.record(capture, catalog.as_ref(), |calls, _| {
                        let row = calls.mixed(1, (0, 0), position.fetch_add(1, SeqCst))?;
                        Ok(calls.copy(tensor(&target), row).and(calls.free(row))?)
                    })
                }
            };
            plan.capture("step", record, &[]);
            let mut replay = plan.build()?;
            let why = reason(&replay).expect("it is not imported");
            assert_eq!(matches!(why, NotImported::Unsteady(_)), is_known, "{why}");
            assert!(
                why.to_string().contains("byte 32 of the arguments of node 1 (kernel `mix`)"),
                "{why}"
            );
            replay.launch(&t.stream)?;
            assert_eq!(out.to_vec()?, [1]);
        }
        Ok(())
    });
}

#[test]
fn a_block_that_has_changed_names_itself_and_the_node() {
    run(|t| {
        for has_child in [false, true] {
            let (mut plan, kernels, word) =
                (Replay::builder(&t.context), t.kernels.clone(), t.word(9)?);
            let (count, child) =
                (plan.parameter("count", 1u32), t.graph_of(Fill::new(&word, 9)?)?.0);
            let record = move |capture: &Capture, v: &Values| {
                has_child.then(|| capture.embed(&child)).transpose()?;
                capture.submit(kernels.fold(&word, 1))?;
                Ok((0..*v.get(count)?)
                    .try_for_each(|_| capture.stream().submit(kernels.count_down(&word)))?)
            };
            plan.capture("mlp", record, &[]);
            let mut replay = plan.build()?;
            assert_eq!(matches!(reason(&replay), Some(NotImported::Unreadable(_))), has_child);
            replay.allow_rebuilds(false);
            let at = if has_child { 4 } else { 2 };
            let cases = [
                (
                    2,
                    format!(
                        "{} nodes where it had {at}, and the first that differs is node {at} (kernel `count_down`)",
                        at + 1
                    ),
                ),
                (0, format!("ends before node {}", at - 1)),
            ];
            for (passes, phrase) in cases {
                // SAFETY: any count does.
                let applied = unsafe { replay.rebind().set(count, passes) }.apply();
                let error = refused(applied, ErrorKind::UpdateRefused, &["block `mlp`", &phrase]);
                assert_eq!(error.label(), Some("mlp"));
            }
        }
        Ok(())
    });
}

/// As a library that adds a WHILE node to its stream's capture. Each pass folds `value` and counts down.
fn add_raw_loop(
    capture: &Capture,
    kernels: &cuda_suite::Kernels,
    [state, count]: &[DeviceBuffer<u32>; 2],
    mut value: u32,
) -> CallbackResult {
    let set = kernels.module.handle().function("set_condition")?;
    let down = kernels.module.handle().function("count_down")?;
    let add = |point: &handles::CapturePoint<'_>| {
        let after = Vec::from_iter(point.dependencies().iter().map(|it| it.0));
        let [mut state, mut count] = [state, count].map(DeviceBuffer::address);
        // SAFETY: the nodes are of the capture's graph or its body, and each kernel is given its arguments.
        unsafe {
            let (root, mut last) = (point.graph(), Vec::new());
            let mut handle = cuda_suite::raw_handle(root, 1)?;
            let (node, body) = cuda_suite::raw_conditional(
                root,
                (root.as_raw(), &after),
                Kind::CU_GRAPH_COND_TYPE_WHILE,
                handle,
            )?;
            let launches = [
                (kernels.fold.handle(), vec![(&raw mut state).cast(), (&raw mut value).cast()]),
                (&down, vec![(&raw mut count).cast()]),
                (&set, vec![(&raw mut handle).cast(), (&raw mut count).cast()]),
            ];
            for (kernel, mut args) in launches {
                let mut params = sys::CUDA_KERNEL_NODE_PARAMS {
                    func: kernel.as_raw(),
                    kernelParams: args.as_mut_ptr(),
                    ..Default::default()
                };
                (params.gridDimX, params.gridDimY, params.gridDimZ) = (1, 1, 1);
                (params.blockDimX, params.blockDimY, params.blockDimZ) = (1, 1, 1);
                let mut new = std::ptr::null_mut();
                root.driver().cuGraphAddKernelNode(
                    &mut new,
                    body,
                    last.as_ptr(),
                    last.len(),
                    &params,
                )?;
                last = vec![new];
            }
            point.continue_after(node)
        }
    };
    // SAFETY: the buffers and the module are named, and the loop ends.
    unsafe {
        capture.foreign(|work| {
            work.writes(state).writes(count).keep(kernels.module.handle().owner());
            Ok(capture.stream().handle().at_capture_point(add).map(drop)?)
        })
    }?;
    Ok(())
}

#[test]
fn blocks_with_conditional_nodes_of_their_own_run_between_other_steps_and_follow_their_parameters()
{
    run(|t| {
        let (words, seen) = ([t.word(0)?, t.word(0)?], PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
        let ([state, count], mut plan) = (words.clone(), Replay::builder(&t.context));
        let (value, last) = (plan.parameter("value", 1u32), plan.parameter("last", 9u32));
        let inner = Replay::builder(&t.context).program(|p| {
            p.run(Fill::new(&count, 3)?)?;
            p.while_loop(&count, |p| {
                p.run(t.kernels.fold(&state, 7)).and(p.run(t.kernels.count_down(&count)))
            })
        })?;
        let (inner, download) = (Mutex::new(inner), Transfer::new(&state, &seen)?);
        let (kernels, again, target) = (t.kernels.clone(), t.kernels.clone(), state.clone());
        let mut replay = plan.program(|p| {
            p.run(Fill::new(&count, 2)?)?;
            p.capture("theirs", move |capture, v| {
                add_raw_loop(capture, &kernels, &words, *v.get(value)?)
            })?;
            p.capture("ours", move |capture, _| {
                inner.lock().unwrap().capture_into(capture.stream())?;
                Ok(capture.stream().submit(&download)?)
            })?;
            p.add(move |v| Ok(again.fold(&target, *v.get(last)?)))
        })?;
        assert!(matches!(reason(&replay), Some(NotImported::Unreadable(_))));
        assert!(replay.to_dot()?.contains("theirs"));
        replay.launch(&t.stream)?;
        assert_eq!(*seen.read()?, [folded(0, [1, 1, 7, 7, 7])]);
        // SAFETY: any values do.
        unsafe {
            assert!(matches!(replay.rebind().set(last, 8).apply()?, Applied::Patched(1)));
            replay.launch(&t.stream)?;
            let applied = replay.rebind().set(value, 2).apply()?;
            assert!(
                matches!(applied, Applied::Rebuilt(_)) && applied.to_string().contains("`theirs`")
            );
        }
        replay.launch(&t.stream)?;
        drop(replay);
        let expected = [[1, 1, 7, 7, 7, 9], [1, 1, 7, 7, 7, 8], [2, 2, 7, 7, 7, 8]].concat();
        assert_eq!(state.to_vec()?, [folded(0, expected)]);
        Ok(())
    });
}

fn looping(t: &Rig) -> Result<impl Fn(&Capture, &Values) -> CallbackResult + Clone + use<>> {
    let (kernels, words) = (t.kernels.clone(), [t.word(0)?, t.word(1)?]);
    Ok(move |capture: &Capture, _: &Values| add_raw_loop(capture, &kernels, &words, 1))
}

#[test]
fn a_block_with_a_conditional_node_is_refused_where_it_would_be_repeated_or_have_work_beside_it() {
    run(|t| {
        let (zero, block) = (t.word(0)?, looping(t)?);
        let outcomes = [
            Replay::builder(&t.context)
                .program(|p| p.do_while(&zero, |p| p.capture("solver", block.clone()))),
            Replay::builder(&t.context)
                .program(|p| p.parallel(|all| all.branch(|p| p.capture("solver", block)))),
        ];
        let wired = |is_in_order: bool| {
            let mut plan = Replay::builder(&t.context);
            let first = plan.add(|_| Ok(Operation::empty()), &[]);
            let solver = plan.capture("solver", looping(t)?, &[first]);
            plan.add(|_| Ok(Operation::empty()), &[if is_in_order { solver } else { first }]);
            plan.build()
        };
        wired(true)?.launch(&t.stream)?;
        for outcome in outcomes.into_iter().chain([wired(false)]) {
            refused(
                outcome,
                ErrorKind::Unsupported,
                &["block `solver`", "has a conditional node", "part of the program"],
            );
        }
        Ok(())
    });
}

#[test]
fn a_capture_that_fails_within_the_replays_own_graph_leaks_nothing() {
    run(|t| {
        let (block, recordings, mut plan) =
            (looping(t)?, AtomicU32::new(0), Replay::builder(&t.context));
        let driver = t.context.handle().driver().clone();
        let record = move |capture: &Capture, v: &Values| {
            block(capture, v)?;
            if recordings.fetch_add(1, SeqCst) == 1 {
                // SAFETY: the call only invalidates the capture.
                unsafe { capture.foreign(|work| Ok(driver.cuStreamSynchronize(work.stream())?)) }?;
            }
            Ok(())
        };
        plan.capture("solver", record, &[]);
        refused(plan.build(), ErrorKind::CaptureFailed, &["record `solver`"]);
        Ok(())
    });
}

#[test]
fn the_check_names_the_step_whose_memory_has_been_freed_even_if_its_address_is_in_use_again() {
    run(|t| {
        let (library, out, weights) = (Library::load(&t.context)?, t.word(0)?, t.word(5)?);
        let (from, to, mut plan) = (tensor(&weights), out.clone(), Replay::builder(&t.context));
        let record = move |capture: &Capture, _: &Values| {
            // SAFETY: the replay is launched only while the weights exist.
            unsafe {
                library.record(capture, None, |calls, _| {
                    Ok(calls.fill(tensor(&to), 0).and(calls.mix(tensor(&to), from, 0, 0))?)
                })
            }
        };
        let first = plan.add(|_| Ok(Operation::empty()), &[]);
        plan.capture("model", record, &[first]);
        let mut replay = plan.build()?;
        replay.check_pointers()?;
        replay.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, mixed(&[0], &[5], 0, 0));
        drop(weights);
        t.context.trim()?;
        let _replacement = t.word(6)?;
        let phrases =
            ["node 1 of step 1, block `model`", "4 bytes", "freed", "build the replay again"];
        assert_eq!(
            refused(replay.check_pointers(), ErrorKind::Unowned, &phrases).label(),
            Some("model")
        );
        Ok(())
    });
}
