//! Captured blocks whose nodes become those of their replay.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use cuda_graph::{
    blocks::{KernelCatalog, KernelKind},
    flow::{Label, Status},
    *,
};
use cuda_suite::{
    Calls, Library, Rig, Tensor, assert_says, edges_of, folded, mixed, refused, run, run_as_12_4,
    run_without_races, tensor,
};

/// Two products of `x`, which the next two kernels add to `out`.
fn layer(calls: &Calls<'_>, x: Tensor, out: Tensor, len: u32) -> CallbackResult {
    let normed = calls.mixed(len, x, 1)?;
    let [q, k] = [calls.mixed(len, normed, 2)?, calls.mixed(len, normed, 3)?];
    calls.free(normed)?;
    calls.mix(out, q, 3, 0).and(calls.mix(out, k, 3, 0))?;
    Ok(calls.free(q).and(calls.free(k))?)
}

fn layer_on_host(x: &[u32], out: &[u32], len: u32) -> Vec<u32> {
    let zeros = vec![0; len as usize];
    let normed = mixed(&zeros, x, 0, 1);
    [2, 3]
        .iter()
        .fold(out.to_vec(), |out, &seed| mixed(&out, &mixed(&zeros, &normed, 0, seed), 3, 0))
}

/// A replay of one [`layer`], with the parameters for its input and its length, and a count of its recordings.
struct Layered {
    replay: Replay,
    x: Parameter<DeviceBuffer<u32>>,
    len: Parameter<u32>,
    recordings: Arc<AtomicU32>,
}

impl Layered {
    fn new(t: &Rig, catalog: KernelCatalog, out: &DeviceBuffer<u32>, len: u32) -> Result<Self> {
        let (mut plan, recordings) = (Replay::builder(&t.context), Arc::new(AtomicU32::new(0)));
        let (x, len) = (plan.parameter("x", t.word(5)?), plan.parameter("len", len));
        let (library, out, count) = (Library::load(&t.context)?, out.clone(), recordings.clone());
        let record = move |capture: &Capture, v: &Values| {
            count.fetch_add(1, SeqCst);
            let (x, &len) = (v.get(x)?, v.get(len)?);
            v.skip_if(len == 1);
            // SAFETY: both buffers are declared, and `mix` writes only its first tensor.
            unsafe {
                library.record(capture, Some(&catalog), |calls, work| {
                    work.reads(x).writes(&out);
                    layer(calls, tensor(x), tensor(&out), len)
                })
            }
        };
        plan.capture("layer", record, &[]);
        Ok(Self { replay: plan.build()?, x, len, recordings })
    }
}

fn edges(replay: &Replay) -> Result<Vec<(usize, usize)>> {
    let mut edges = Vec::from_iter(edges_of(&replay.to_dot()?).into_iter().map(|it| (it.0, it.1)));
    edges.sort_unstable();
    Ok(edges)
}

fn is_imported(replay: &Replay) -> bool {
    replay.blocks().iter().all(|block| block.not_imported.is_none())
}

fn a_call_with_a_temporary_runs_in_a_loop_and_a_checkpoint(t: &Rig) -> cuda_suite::Outcome {
    let (library, [count, flag, out]) =
        (Library::load(&t.context)?, [t.word(0)?, t.word(1)?, t.word(0)?]);
    let (mut plan, target) = (Replay::builder(&t.context), out.clone());
    let x = plan.parameter("x", t.word(5)?);
    let record = move |capture: &Capture, v: &Values| {
        let x = v.get(x)?;
        // SAFETY: both buffers are declared.
        unsafe {
            library.record(capture, None, |calls, work| {
                work.reads(x).writes(&target);
                let temporary = calls.mixed(2, tensor(x), 1)?;
                Ok(calls.mix(tensor(&target), temporary, 3, 0).and(calls.free(temporary))?)
            })
        }
    };
    let mut replay = plan.program(|p| {
        p.checkpoint(Label(1), &flag, |p| {
            p.run(Fill::new(&count, 3)?)?;
            p.while_loop(&count, |p| {
                p.capture("call", record)?;
                p.run(t.kernels.count_down(&count))
            })
        })
    })?;
    let passes = |out, x| {
        (0..3).fold(out, |out: Vec<u32>, _| mixed(&out, &mixed(&[0; 2], &[x], 0, 1), 3, 0))
    };
    assert_eq!(replay.launch_with_outputs(&t.stream)?.wait()?.status()?, Status::Yielded(Label(1)));
    t.stream.submit(Fill::new(&flag, 0)?)?;
    replay.resume(Label(1), &t.stream)?.wait()?;
    assert!(matches!(replay.rebind().swap(x, &t.word(6)?).apply()?, Applied::Patched(1)));
    replay.resume(Label(1), &t.stream)?.wait()?;
    replay.launch(&t.stream)?;
    assert_eq!(out.to_vec()?, passes(passes(passes(vec![0], 5), 6), 6));
    assert_eq!((is_imported(&replay), t.graph_memory()?), (true, 0));
    Ok(())
}

#[test]
fn a_block_that_allocates_runs_in_loops_is_resumed_and_is_patched() {
    run(a_call_with_a_temporary_runs_in_a_loop_and_a_checkpoint);
    run_as_12_4(a_call_with_a_temporary_runs_in_a_loop_and_a_checkpoint);
}

#[test]
fn a_catalog_gives_a_block_the_branches_that_its_kernels_allow() {
    run_without_races(|t| {
        let (chain, fork) = (
            vec![(0, 1), (1, 2), (1, 3), (2, 4), (3, 4)],
            vec![(0, 1), (0, 2), (1, 3), (2, 4), (3, 4)],
        );
        // Only PTX says that a kernel's result is not written again.
        let cases = [
            (Library::ptx(), fork),
            (Library::catalog(KernelKind::Direct), chain.clone()),
            (Library::catalog(KernelKind::Results), chain),
        ];
        for (catalog, expected) in cases {
            let out = t.word(7)?;
            let mut replay = Layered::new(t, catalog, &out, 4)?.replay;
            assert_eq!(edges(&replay)?, expected);
            assert_says(&replay, &["import: 1 of 1 block, with 5 nodes and 3 allocations"]);
            replay.launch(&t.stream)?;
            assert_eq!(out.to_vec()?, layer_on_host(&[5], &[7], 4));
        }
        Ok(())
    });
}

#[test]
fn products_run_beside_each_other_and_a_small_kernel_starts_with_them() {
    run_without_races(|t| {
        let (known, blas) = (Library::load(&t.context)?, Library::load(&t.context)?);
        let (ptx, results) = (Library::ptx(), Library::catalog(KernelKind::Results));
        let [x, q, k] = [t.word(5)?, t.word(0)?, t.word(0)?];
        let (mut plan, outs) = (Replay::builder(&t.context), [q.clone(), k.clone()]);
        let record = move |capture: &Capture, _: &Values| {
            let mut normed = (0, 0);
            // SAFETY: the closure holds the input, the rest is declared, and `mix` writes only its first tensor.
            unsafe {
                known.record(capture, Some(&ptx), |calls, _| {
                    Ok(calls.mixed(2, tensor(&x), 1).map(|it| normed = it)?)
                })?;
                blas.record(capture, Some(&results), |calls, work| {
                    work.writes(&outs[0]).writes(&outs[1]);
                    outs.iter().try_for_each(|out| calls.mix(tensor(out), normed, 0, 2))?;
                    Ok(calls.free(normed)?)
                })?;
                known.record(capture, Some(&ptx), |calls, _| {
                    Ok(calls.mix(tensor(&outs[0]), tensor(&outs[1]), 1, 0)?)
                })
            }
        };
        plan.capture("attention", record, &[]);
        let mut replay = plan.build()?;
        assert_eq!(edges(&replay)?, [(0, 1), (0, 2), (1, 3), (2, 3)]);
        assert_eq!(replay.to_dot()?.matches("started").count(), 2);
        replay.launch(&t.stream)?;
        let expected = mixed(&[0], &mixed(&[0; 2], &[5], 0, 1), 0, 2);
        assert_eq!([q.to_vec()?, k.to_vec()?], [mixed(&expected, &expected, 1, 0), expected]);
        Ok(())
    });
}

#[test]
fn kernels_whose_ptx_is_known_get_waits_and_others_get_no_programmatic_edge() {
    run(|t| {
        let out = t.word(0)?;
        let (known, direct) = (Library::ptx(), Library::catalog(KernelKind::Direct));
        assert_says(&Layered::new(t, known, &out, 4)?.replay, &["5 of 5 edges programmatic"]);
        let lines = ["0 of 5 edges programmatic", "4 nodes of s0: its kernel is machine code"];
        assert_says(&Layered::new(t, direct, &out, 4)?.replay, &lines);
        let wrong = Library::catalog(KernelKind::Ptx(".version 8.4 .entry other() {}".into()));
        let built = Layered::new(t, wrong, &out, 4).map(|it| it.replay);
        refused(built, ErrorKind::InvalidArgument, &["`layer`", "`mix`", "no such kernel"]);
        Ok(())
    });
}

#[test]
fn a_block_is_patched_as_its_temporaries_grow_and_can_be_skipped() {
    run_without_races(|t| {
        let out = t.word(7)?;
        let Layered { mut replay, x, len, recordings } = Layered::new(t, Library::ptx(), &out, 4)?;
        assert_eq!(recordings.load(SeqCst), 2);
        replay.allow_rebuilds(false);
        let (mut expected, gate) = (vec![7], t.gate()?);
        for (value, words) in [(6, 4), (7, 300), (8, 1), (9, 2)] {
            // SAFETY: any length does.
            let applied =
                unsafe { replay.rebind().swap(x, &t.word(value)?).set(len, words) }.apply()?;
            assert!(matches!(applied, Applied::Patched(1)), "{applied}");
            replay.launch(&t.stream)?;
            if words != 1 {
                expected = layer_on_host(&[value], &expected, words);
            }
        }
        gate.open();
        assert_eq!(out.to_vec()?, expected);
        // Neither an earlier input nor an earlier arena stays.
        let arena = replay.to_text().split_whitespace().nth(2).map(str::parse::<usize>);
        assert_eq!(arena, Some(Ok(3 * 2048 + 768)));
        t.await_device_bytes(8 + 3 * 2048 + 768);
        Ok(())
    });
}

#[test]
fn the_blocks_of_a_cache_share_one_arena_and_move_there_without_being_recorded() {
    run_without_races(|t| {
        let (out, catalog, mut counts) = (t.word(7)?, Library::ptx(), Vec::new());
        let mut cache = ReplayCache::new(CacheBudget { replays: 8, bytes: usize::MAX });
        let mut expected = vec![7];
        for len in [64, 640, 64, 6400, 640, 64] {
            let build = || {
                let Layered { replay, recordings, .. } =
                    Layered::new(t, catalog.clone(), &out, len)?;
                counts.push(recordings);
                Ok((replay, ()))
            };
            cache.get_or_build(&len, build)?.0.launch(&t.stream)?;
            expected = layer_on_host(&[5], &expected, len);
        }
        assert_eq!(out.to_vec()?, expected);
        assert_eq!(Vec::from_iter(counts.iter().map(|it| it.load(SeqCst))), [2; 3]);
        assert_eq!(cache.stats().rebuilds, 0);
        t.await_device_bytes(4 * 4 + 3 * 4 * 6400 + 768);
        Ok(())
    });
}

#[test]
fn a_replay_with_imported_blocks_can_be_included_in_parallel_and_added_to_a_capture() {
    run(|t| {
        let out = t.word(7)?;
        let layered = Layered::new(t, Library::ptx(), &out, 4)?;
        let (graph, ()) =
            Graph::capture(&t.context, |it| Ok(layered.replay.capture_into(it.stream())?))?;
        assert_eq!(layered.recordings.load(SeqCst), 2);
        let mut twice = Replay::builder(&t.context).program(|p| {
            p.include(&layered.replay)?;
            p.parallel(|all| all.branch(|p| p.include(&layered.replay)))
        })?;
        drop(layered);
        flush()?;
        graph.instantiate()?.launch(&t.stream)?;
        twice.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, (0..3).fold(vec![7], |out, _| layer_on_host(&[5], &out, 4)));
        Ok(())
    });
}

#[test]
fn a_block_with_forks_keeps_its_edges() {
    run_without_races(|t| {
        let (library, outs) = (Library::load(&t.context)?, [t.word(0)?, t.word(0)?]);
        let (mut plan, targets) = (Replay::builder(&t.context), outs.clone());
        let record = move |capture: &Capture, _: &Values| {
            let mut shared = (0, 0);
            // SAFETY: the closure holds the buffers, and the branches write different ones.
            unsafe {
                library.record(capture, None, |calls, _| {
                    Ok(calls.mixed(2, (0, 0), 9).map(|it| shared = it)?)
                })?;
                let side = capture.fork()?;
                for (branch, out) in [capture, &side].into_iter().zip(&targets) {
                    library.record(branch, None, |calls, _| {
                        Ok(calls.mix(tensor(out), shared, 0, 0)?)
                    })?;
                }
                capture.join(&side)?;
                library.record(capture, None, |calls, _| Ok(calls.free(shared)?))
            }
        };
        plan.capture("forked", record, &[]);
        let mut replay = plan.build()?;
        assert_eq!(edges(&replay)?, [(0, 1), (1, 2), (1, 3), (2, 4), (3, 4)]);
        replay.launch(&t.stream)?;
        let expected = mixed(&[0], &[9, 10], 0, 0);
        assert_eq!([outs[0].to_vec()?, outs[1].to_vec()?], [expected.clone(), expected]);
        assert!(is_imported(&replay));
        Ok(())
    });
}

#[test]
fn a_block_keeps_the_programmatic_edges_that_its_library_has_made() {
    run(|t| {
        let (mut plan, state) = (Replay::builder(&t.context), t.word(0)?);
        let (kernels, target) = (t.kernels.clone(), state.clone());
        let last = plan.parameter("last", 2u32);
        let record = move |capture: &Capture, v: &Values| {
            let steps = [1, *v.get(last)?].map(|value| kernels.fold(&target, value));
            let inner = Replay::builder(target.context())
                .program(|p| steps.into_iter().try_for_each(|it| p.run(it)))?;
            // SAFETY: the capture holds all that the replay's work uses.
            unsafe { capture.foreign(|_| Ok(inner.capture_into(capture.stream())?)) }?;
            Ok(())
        };
        plan.capture("theirs", record, &[]);
        let mut replay = plan.build()?;
        assert_says(&replay, &["overlap: 1 of"]);
        replay.launch(&t.stream)?;
        // SAFETY: any value does.
        assert!(matches!(unsafe { replay.rebind().set(last, 3) }.apply()?, Applied::Patched(1)));
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [1, 2, 1, 3])]);
        Ok(())
    });
}

#[test]
fn an_imported_kernel_keeps_an_attribute_that_only_its_library_sets() {
    use sys::{CUlaunchAttributeID as Id, CUlaunchMemSyncDomain as Domain, *};
    const ID: Id = Id::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
    const REMOTE: Domain = Domain::CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;

    run(|t| {
        let (mut plan, nothing) =
            (Replay::builder(&t.context), t.kernels.module.kernel::<()>("nothing")?);
        let record = move |capture: &Capture, _: &Values| {
            let mut attribute = CUlaunchAttribute { id: ID, ..Default::default() };
            attribute.value.memSyncDomain = REMOTE;
            let mut config =
                CUlaunchConfig { attrs: &mut attribute, numAttrs: 1, ..Default::default() };
            (config.gridDimX, config.gridDimY, config.gridDimZ) = (1, 1, 1);
            (config.blockDimX, config.blockDimY, config.blockDimZ) = (1, 1, 1);
            let (kernel, none) = (nothing.handle(), std::ptr::null_mut());
            // SAFETY: the kernel touches nothing, and its module is kept.
            unsafe {
                capture.foreign(|work| {
                    config.hStream = work.keep(kernel.module().owner()).stream();
                    Ok(kernel.module().context().driver().cuLaunchKernelEx(
                        &config,
                        kernel.as_raw(),
                        none,
                        none,
                    )?)
                })
            }?;
            Ok(())
        };
        plan.capture("collective", record, &[]);
        let replay = plan.build()?;
        let (graph, ()) = Graph::capture(&t.context, |it| Ok(replay.capture_into(it.stream())?))?;
        let (raw, mut node, mut value) =
            (graph.as_raw()?, std::ptr::null_mut(), CUlaunchAttributeValue::default());
        // SAFETY: the graph has one node, which is a kernel, and the value is of that attribute.
        let domain = t.raw(|driver| unsafe {
            driver.cuGraphGetNodes(raw, &mut node, &mut 1)?;
            driver.cuGraphKernelNodeGetAttribute(node, ID, &mut value).map(|()| value.memSyncDomain)
        })?;
        assert_eq!(domain, REMOTE);
        Ok(())
    });
}

#[test]
fn a_block_that_writes_scratch_buffers_which_touch_has_the_accesses_of_each() {
    run_without_races(|t| {
        let (out, mut plan) = (t.word(0)?, Replay::builder(&t.context));
        let (at, target) = (plan.parameter("at", 40usize), out.clone());
        let mut replay = plan.program(|p| {
            let [a, b] = ["a", "b"].map(|name| p.scratch::<u32>(name, 64));
            p.capture("both", move |capture, v| {
                capture.submit(Fill::new(&v.scratch(a)?, 1)?)?;
                Ok(capture.stream().submit(Fill::new(&v.scratch(b)?.slice(..8)?, 2)?)?)
            })?;
            p.add(move |v| Transfer::new(&v.scratch(b)?.slice(*v.get(at)?..=*v.get(at)?)?, &target))
        })?;
        // SAFETY: the word is within the buffer.
        unsafe { replay.rebind().set(at, 2) }.apply()?;
        replay.launch(&t.stream)?;
        assert_eq!(out.to_vec()?, [2]);
        Ok(())
    });
}

#[test]
fn a_known_kernel_that_is_given_a_scratch_buffer_undeclared_is_ordered_in_a_resume_too() {
    run_without_races(|t| {
        let (library, catalog, out) = (Library::load(&t.context)?, Library::ptx(), t.word(0)?);
        let target = out.clone();
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.resume_point(Label(1))?;
            let [a, b] = ["a", "b"].map(|name| p.scratch::<u32>(name, 8));
            p.add(move |v| Fill::new(&v.scratch(a)?, 1))?;
            p.capture("writer", move |capture, v| {
                let b = tensor(&v.scratch(b)?);
                // SAFETY: the replay holds its scratch buffers, and `mix` writes only its first tensor.
                unsafe {
                    library.record(capture, Some(&catalog), |calls, _| {
                        Ok(calls.mix(b, (0, 0), 0, 5)?)
                    })
                }
            })?;
            p.add(move |v| Transfer::new(&v.scratch(b)?.slice(6..7)?, &target))
        })?;
        replay.resume(Label(1), &t.stream)?.wait()?;
        assert_eq!(out.to_vec()?, [11]);
        Ok(())
    });
}
