//! Other libraries' work as it really comes: with temporaries, results and tables on the host.

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use cuda_graph::{
    flow::{Label, Status},
    sys::{CUdeviceptr, CUstream, Driver},
    *,
};
use cuda_suite::{RawMemory, eventually, folded, refused, run, run_as_12_4};

const LEN: usize = 1 << 18;

/// As a tensor library does, this allocates a temporary and a result, frees the first and returns the
/// second. That starts with the word at `x`, and has `filler` after it.
///
/// # Safety
/// `x` is a word on the device.
unsafe fn forward(
    driver: &Driver,
    x: CUdeviceptr,
    filler: u32,
    stream: CUstream,
) -> Result<CUdeviceptr, sys::Error> {
    let (mut temporary, mut result) = (0, 0);
    // SAFETY: the caller's promise, and all else is within the allocations.
    unsafe {
        driver.cuMemAllocAsync(&mut temporary, 4 * LEN, stream)?;
        driver.cuMemsetD32Async(temporary, filler, LEN, stream)?;
        driver.cuMemcpyDtoDAsync(temporary, x, 4, stream)?;
        driver.cuMemAllocAsync(&mut result, 4 * LEN, stream)?;
        driver.cuMemcpyDtoDAsync(result, temporary, 4 * LEN, stream)?;
        driver.cuMemFreeAsync(temporary, stream)?;
    }
    Ok(result)
}

fn step(
    capture: &Capture,
    x: &DeviceBuffer<u32>,
    filler: u32,
    out: &Buffer<u32, impl Memory>,
) -> CallbackResult {
    let driver = x.context().handle().driver();
    // SAFETY: the word is declared, and the rest is the work's own.
    unsafe {
        capture.foreign(|work| {
            let result = forward(driver, x.address(), filler, work.reads(x).stream())?;
            work.returns(result, out).returns(0, &out.slice(..0)?);
            Ok(())
        })
    }?;
    Ok(())
}

/// As [`step`], with a child node, which keeps its block from being imported.
fn unimportable_step(
    capture: &Capture,
    x: &DeviceBuffer<u32>,
    filler: u32,
    out: &Buffer<u32, impl Memory>,
) -> CallbackResult {
    let mut child = Graph::new(x.context())?;
    child.add(Operation::empty(), &[])?;
    capture.embed(&child)?;
    step(capture, x, filler, out)
}

#[test]
fn the_result_of_an_imported_block_stays_valid_while_other_graphs_allocate() {
    run(|t| {
        let (mut plan, out) = (Replay::builder(&t.context), DeviceBuffer::zeroed(&t.context, LEN)?);
        let (x, other, result) = (plan.parameter("x", t.word(1)?), t.word(0)?, out.clone());
        plan.capture("mlp", move |capture, v| step(capture, v.get(x)?, 7, &result), &[]);
        let mut replay = plan.build()?;
        assert!(matches!(replay.rebind().swap(x, &t.word(2)?).apply()?, Applied::Patched(1)));
        replay.launch(&t.stream)?;
        drop(replay);
        assert_eq!(t.graph_memory()?, 0);
        Graph::capture(&t.context, |capture| step(capture, &other, 9, &other))?
            .0
            .instantiate()?
            .launch(&t.stream)?;
        let words = out.to_vec()?;
        assert_eq!((words[0], words[1], words[LEN - 1]), (2, 7, 7));
        Ok(())
    });
}

#[test]
fn a_step_that_allocates_frees_and_returns_a_result_replays_and_leaks_nothing() {
    run(|t| {
        let (x, out) = (t.word(0)?, PinnedBuffer::<u32>::zeroed(&t.context, LEN)?);
        let (graph, ()) = Graph::capture(&t.context, |capture| step(capture, &x, 9, &out))?;
        let exec = graph.instantiate()?;
        for number in 1..=20 {
            t.stream.submit(Fill::new(&x, number)?)?;
            exec.launch(&t.stream)?;
            let out = out.read()?;
            assert_eq!((out[0], out[1], out[LEN - 1]), (number, 9, 9));
        }
        exec.launch(&t.stream)?;
        drop((graph, exec));
        assert_eq!(t.graph_memory()?, 0);
        Ok(())
    });
}

#[test]
fn a_result_that_is_freed_too_small_or_not_the_captures_is_refused() {
    run(|t| {
        let (x, out) = (t.word(0)?, DeviceBuffer::<u32>::zeroed(&t.context, 2)?);
        let cases = [
            (true, 0, ErrorKind::Removed, "has freed it"),
            (
                false,
                4 * LEN as u64 - 4,
                ErrorKind::InvalidArgument,
                "it has 4 bytes and the buffer 8",
            ),
            (false, 1 << 40, ErrorKind::InvalidArgument, "allocated nothing there"),
        ];
        for (is_freed, offset, kind, phrase) in cases {
            // SAFETY: as in `step`.
            let captured = unsafe {
                t.foreign_graph(|driver, work| {
                    let result =
                        forward(driver, x.address(), 0, work.reads(&x).label("mlp").stream())?;
                    work.returns(result + offset, &out);
                    if is_freed { driver.cuMemFreeAsync(result, work.stream()) } else { Ok(()) }
                })
            };
            refused(captured, kind, &["`mlp`", "return the result", phrase]);
        }
        assert_eq!(t.graph_memory()?, 0);
        Ok(())
    });
}

#[test]
fn a_replay_with_a_block_that_is_moved_into_it_patches_its_other_steps_and_rebuilds_for_that_one() {
    cuda_suite::run_from(sys::Version::new(12, 9), |t| {
        let (out, log) = (DeviceBuffer::<u32>::zeroed(&t.context, 2)?, t.log()?);
        let mut plan = Replay::builder(&t.context);
        let (x, filler) = (plan.parameter("x", t.word(1)?), plan.parameter("filler", 7u32));
        let (added, also) = (plan.parameter("added", t.word(10)?), plan.parameter("also", 0u32));
        let [first, second, third] =
            [(); 3].map(|()| (out.clone(), t.kernels.clone(), log.clone()));
        let block = plan.capture(
            "mlp",
            move |c, v| unimportable_step(c, v.get(x)?, *v.get(filler)?, &first.0),
            &[],
        );
        let plain = plan.capture(
            "plain",
            move |c, v| {
                second.1.foreign_fold(c, &second.0, *v.get(also)?)?;
                Ok(c.stream().submit(second.1.append(&second.2, &second.0))?)
            },
            &[block],
        );
        plan.add(move |v| Ok(third.1.append(&third.2, v.get(added)?)), &[plain]);
        plan = plan.budget(Budget { owners: 1, bytes: usize::MAX });
        let mut replay = plan.build()?;

        let gate = t.gate()?;
        replay.launch(&t.stream)?;
        assert!(matches!(replay.rebind().swap(added, &t.word(11)?).apply()?, Applied::Patched(1)));
        replay.launch(&t.stream)?;
        let applied = replay.rebind().swap(x, &t.word(2)?).apply()?;
        assert!(
            applied.to_string().contains("block `mlp` has changed")
                && matches!(applied, Applied::Rebuilt(_))
        );
        replay.launch(&t.stream)?;
        // SAFETY: any value does.
        assert!(matches!(unsafe { replay.rebind().set(also, 1) }.apply()?, Applied::Patched(1)));
        replay.launch(&t.stream)?;

        replay.allow_rebuilds(false);
        // SAFETY: as above.
        refused(
            unsafe { replay.rebind().set(filler, 8).set(also, 2) }.apply(),
            ErrorKind::UpdateRefused,
            &["forbidden"],
        );
        replay.rebind().swap(added, &t.word(12)?).apply()?;
        assert!(matches!(
            replay.rebind().swap(added, &t.word(13)?).apply()?,
            Applied::Updated(Reason::OverBudget)
        ));
        assert!(replay.to_dot()?.contains("mlp"));
        replay.launch(&t.stream)?;
        replay.instance()?.launch(&t.stream)?;
        drop(replay);
        gate.open();
        assert_eq!(t.entries(&log)?, [3, 10, 3, 11, 6, 11, 7, 11, 7, 13, 7, 13]);
        assert_eq!(out.to_vec()?[1], 7);
        assert_eq!(t.graph_memory()?, 0);
        Ok(())
    });
}

#[test]
fn a_program_can_allocate_before_its_loops_and_be_resumed_there() {
    cuda_suite::run_from(sys::Version::new(12, 9), |t| {
        let (x, out, count) = (t.word(5)?, t.word(0)?, t.word(0)?);
        let (input, result) = (x.clone(), out.clone());
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.run(t.kernels.fold(&x, 0))?;
            p.resume_point(Label(1))?;
            p.capture("prefill", move |capture, _| unimportable_step(capture, &input, 0, &result))?;
            p.run(Fill::new(&count, 2)?)?;
            p.while_loop(&count, |p| {
                p.run(t.kernels.fold(&out, 1))?;
                p.run(t.kernels.count_down(&count))
            })
        })?;
        replay.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, [folded(15, [1, 1])]);
        t.stream.submit(Fill::new(&x, 2)?)?;
        assert_eq!(replay.resume(Label(1), &t.stream)?.wait()?.status()?, Status::Done);
        assert_eq!(out.to_vec()?, [folded(2, [1, 1])]);
        drop(replay);
        assert_eq!(t.graph_memory()?, 0);
        Ok(())
    });
}

#[test]
fn a_block_can_allocate_and_have_a_loop() {
    run(|t| {
        let (mut plan, count, x, out) =
            (Replay::builder(&t.context), t.word(2)?, t.word(0)?, t.word(0)?);
        let inner = Replay::builder(&t.context).program(|p| {
            p.do_while(&count, |p| {
                p.run(t.kernels.fold(&x, 1)).and(p.run(t.kernels.count_down(&count)))
            })
        })?;
        let (inner, result) = (std::sync::Mutex::new(inner), out.clone());
        let both = move |capture: &Capture, _: &Values| {
            inner.lock().unwrap().capture_into(capture.stream())?;
            step(capture, &x, 0, &result)
        };
        plan.capture("mlp", both, &[]);
        let mut replay = plan.build()?;
        (0..2).try_for_each(|_| replay.launch(&t.stream))?;
        assert_eq!(out.to_vec()?, [folded(0, [1; 3])]);
        drop(replay);
        assert_eq!(t.graph_memory()?, 0);
        Ok(())
    });
}

#[test]
fn a_block_that_allocates_and_later_asks_for_more_is_told_so() {
    cuda_suite::run_from(sys::Version::new(12, 9), |t| {
        let (mut plan, x, is_warm) =
            (Replay::builder(&t.context), t.word(0)?, AtomicBool::new(false));
        let late = plan.parameter("late", 1u32);
        let record = move |capture: &Capture, v: &Values| {
            unimportable_step(
                capture,
                &x,
                if is_warm.swap(true, SeqCst) { *v.get(late)? } else { 0 },
                &x,
            )
        };
        plan.capture("mlp", record, &[]);
        refused(
            plan.build()?.to_dot(),
            ErrorKind::InvalidArgument,
            &["`mlp`", "`late`", "each time"],
        );
        Ok(())
    });
}

#[test]
fn on_an_older_driver_a_block_that_allocates_and_is_not_imported_is_refused_with_the_version() {
    run_as_12_4(|t| {
        let (mut plan, x, out) = (Replay::builder(&t.context), t.word(0)?, t.word(0)?);
        plan.capture("mlp", move |capture, _| unimportable_step(capture, &x, 0, &out), &[]);
        refused(plan.build(), ErrorKind::Unsupported, &["`mlp`", "CUDA 12.9", "memory that lasts"]);
        Ok(())
    });
}

#[test]
fn a_copy_with_pageable_memory_that_nothing_owns_is_refused_by_its_node() {
    type Copy = unsafe fn(&Driver, CUdeviceptr, *mut u32, CUstream) -> Result<(), sys::Error>;
    // SAFETY: the caller gives a word on each side.
    let copies: [(Copy, &str); 3] = unsafe {
        [
            (
                |d, word, host, stream| d.cuMemcpyHtoDAsync(word, host.cast(), 4, stream),
                "would read",
            ),
            (|d, word, host, stream| d.cuMemcpyAsync(word, host as u64, 4, stream), "would read"),
            (|d, word, host, stream| d.cuMemcpyAsync(host as u64, word, 4, stream), "would write"),
        ]
    };
    run(|t| {
        let word = t.word(0)?;
        for (copy, phrase) in copies {
            // SAFETY: the graph is refused, and so never runs.
            let captured = unsafe {
                t.foreign_graph(|driver, work| {
                    let (stream, mut table) = (work.writes(&word).label("rope").stream(), vec![1]);
                    driver.cuMemsetD32Async(word.address(), 0, 1, stream)?;
                    copy(driver, word.address(), table.as_mut_ptr(), stream)
                })
            };
            let phrases = ["`rope`", "node 1 is a copy", "4 bytes", phrase, "trust_pageable"];
            assert_eq!(refused(captured, ErrorKind::Unowned, &phrases).label(), Some("rope"));
        }
        Ok(())
    });
}

#[test]
fn a_table_that_is_declared_or_vouched_for_is_read_at_each_launch() {
    static LASTING: [u32; 1] = [8];
    run(|t| {
        let (words, table) =
            (DeviceBuffer::<u32>::zeroed(&t.context, 2)?, Arc::<[u32]>::from([5, 6]));
        let upload = |driver: &Driver, index: u64, from: &u32, stream| {
            // SAFETY: both sides have a word there.
            unsafe {
                driver.cuMemcpyHtoDAsync(
                    words.address() + 4 * index,
                    ptr::from_ref(from).cast(),
                    4,
                    stream,
                )
            }
        };
        // SAFETY: one table is declared, and the other lasts.
        let (declared, vouched) = unsafe {
            (
                t.foreign_graph(|d, work| {
                    upload(d, 0, &table[1], work.writes(&words).reads_pageable(&table).stream())
                })?,
                t.foreign_graph(|d, work| {
                    upload(d, 1, &LASTING[0], work.writes(&words).trust_pageable().stream())
                })?,
            )
        };
        let (alive, exec) = (Arc::downgrade(&table), declared.0.instantiate()?);
        drop((table, declared));
        flush()?;
        assert_eq!(alive.strong_count(), 1);
        exec.launch(&t.stream)?;
        assert_eq!(t.after(&vouched.0.instantiate()?, &words)?, [6, 8]);
        drop(exec);
        eventually("the table is released", || alive.strong_count() == 0);
        Ok(())
    });
}

#[test]
fn a_node_that_the_library_leaves_beside_its_stream_is_no_unjoined_fork() {
    run(|t| {
        let word = t.word(0)?;
        // SAFETY: the fill fits its buffer, and the other node does nothing.
        let (graph, nodes) = unsafe {
            t.foreign_graph(|driver, work| {
                let (stream, mut graph) = (work.writes(&word).stream(), ptr::null_mut());
                let (status, nodes, data) =
                    (&mut sys::CUstreamCaptureStatus(0), ptr::null_mut(), ptr::null_mut());
                driver.cuStreamGetCaptureInfo(
                    stream, status, &mut 0, &mut graph, nodes, data, &mut 0,
                )?;
                let type_ = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
                let empty = &mut sys::CUgraphNodeParams { type_, ..Default::default() };
                driver.cuGraphAddNode(
                    &mut ptr::null_mut(),
                    graph,
                    ptr::null(),
                    ptr::null(),
                    0,
                    empty,
                )?;
                driver.cuMemsetD32Async(word.address(), 3, 1, stream)
            })
        }?;
        assert_eq!((nodes.len(), t.after(&graph.instantiate()?, &word)?), (2, vec![3]));
        Ok(())
    });
}

#[test]
fn an_allocation_that_outlives_its_capture_is_refused_in_graphs_blocks_and_raw_graphs() {
    fn escape(capture: &Capture, x: &DeviceBuffer<u32>) -> CallbackResult<CUdeviceptr> {
        let (driver, mut result) = (x.context().handle().driver(), 0);
        // SAFETY: the word is declared, and the rest is the work's own.
        unsafe {
            capture.foreign(|work| {
                result = forward(driver, x.address(), 0, work.reads(x).label("mlp").stream())?;
                Ok(())
            })
        }?;
        Ok(result)
    }

    run(|t| {
        let (x, driver) = (t.word(0)?, t.context.handle().driver());
        let phrases = ["`mlp`", "allocates 1048576 bytes", "does not free", "`Foreign::returns`"];
        let captured = Graph::capture(&t.context, |capture| escape(capture, &x));
        assert_eq!(refused(captured, ErrorKind::Unowned, &phrases).label(), Some("mlp"));

        let (mut plan, input) = (Replay::builder(&t.context), x.clone());
        plan.capture("block", move |capture, _| escape(capture, &input).map(drop), &[]);
        refused(plan.build(), ErrorKind::Unowned, &[&phrases[..], &["`block`"]].concat());

        // SAFETY: the graph is refused, and so stays ours to destroy.
        unsafe {
            let raw = t.raw_graph(|d, stream| forward(d, x.address(), 0, stream).map(drop))?;
            let adopted = Graph::from_raw(&t.context, raw, Custody::Adopted(()), |_| ());
            refused(adopted, ErrorKind::Unowned, &["does not free", "within the graph"]);
            t.raw(|driver| driver.cuGraphDestroy(raw))?;
        }

        // A later piece of the same capture can free it.
        let (graph, _) = Graph::capture(&t.context, |capture| {
            let result = escape(capture, &x)?;
            // SAFETY: nothing uses it afterwards.
            Ok(unsafe {
                capture.foreign(|work| Ok(driver.cuMemFreeAsync(result, work.stream())?))
            }?)
        })?;
        graph.instantiate()?.launch(&t.stream)?;
        drop(graph);
        assert_eq!(t.graph_memory()?, 0);
        Ok(())
    });
}

#[test]
fn a_copy_or_fill_with_undeclared_pinned_or_managed_memory_is_refused_unless_it_is_vouched_for() {
    type Work = unsafe fn(&Driver, CUdeviceptr, CUdeviceptr, CUstream) -> Result<(), sys::Error>;
    // SAFETY: the caller gives two words.
    let all: [(Work, &str); 3] = unsafe {
        [
            (|d, _, host, stream| d.cuMemsetD32Async(host, 7, 1, stream), "would write"),
            (|d, word, host, stream| d.cuMemcpyAsync(word, host, 4, stream), "would read"),
            (|d, word, host, stream| d.cuMemcpyAsync(host, word, 4, stream), "would write"),
        ]
    };
    run(|t| {
        let (pinned, managed) =
            (PinnedBuffer::<u32>::zeroed(&t.context, 1)?, RawMemory::managed(&t.context, 4)?);
        for (host, kind) in [(pinned.address(), "pinned"), (managed.address, "managed")] {
            let word = t.word(0)?;
            for (work, verb) in all {
                // SAFETY: the memory outlives the launch, and the host does not use it.
                let capture = |is_vouched| unsafe {
                    t.foreign_graph(|driver, foreign| {
                        if is_vouched {
                            foreign.trust_pageable();
                        }
                        work(driver, word.address(), host, foreign.writes(&word).stream())
                    })
                };
                let phrases = ["node 0", &format!("{verb} {kind} memory"), "trust_pageable"];
                refused(capture(false), ErrorKind::Unowned, &phrases);
                capture(true)?.0.instantiate()?.launch(&t.stream)?;
                t.stream.synchronize()?;
            }
            assert_eq!(word.to_vec()?, [7]);
        }

        // SAFETY: the graph is refused.
        let only_read = unsafe {
            t.foreign_graph(|d, work| {
                all[0].0(d, 0, pinned.address(), work.reads(&pinned).stream())
            })
        };
        refused(only_read, ErrorKind::Unowned, &["would write pinned memory", "`writes`"]);
        Ok(())
    });
}
