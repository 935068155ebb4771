//! Launches of no blocks, and steps that skip themselves.

use cuda_graph::*;
use cuda_suite::{Rig, folded, refused, run};

fn fold_on(t: &Rig, grid: Grid, state: &DeviceBuffer<u32>) -> Launch {
    assert!(grid.blocks().x <= 2);
    // SAFETY: each thread touches the one element.
    unsafe { t.kernels.fold.launch(grid, (state, 1)) }
}

#[test]
fn a_launch_of_no_blocks_runs_nothing_on_every_target() {
    run(|t| {
        let (state, none, one) = (t.word(0)?, Grid::new(0, 32), Grid::new(1, 1));
        t.stream.submit(fold_on(t, Grid::new((2, 0), 1), &state))?;
        Graph::capture(&t.context, |c| Ok(c.submit(fold_on(t, none, &state))?))?
            .0
            .instantiate()?
            .launch(&t.stream)?;
        let (mut graph, node) = t.graph_of(fold_on(t, none, &state))?;
        assert_eq!(graph.params(&node)?.to_string(), "kernel fold, (0, 1, 1) x (32, 1, 1)");
        let mut exec = graph.instantiate()?;
        assert_eq!(t.after(&exec, &state)?, [0]);

        // SAFETY: at most one thread touches the one element.
        let [to_one, to_none] = [one, none].map(|grid| unsafe { Change::new().grid(grid) });
        exec.change_node(&node, to_one)?;
        assert_eq!(t.after(&exec, &state)?, [1]);
        exec.change_node(&node, to_none)?;
        assert_eq!(t.after(&exec, &state)?, [1]);
        graph.update_node(&node, fold_on(t, one, &state))?;
        exec.update(&graph)?;
        assert_eq!(t.after(&exec, &state)?, [4]);
        refused(
            t.stream.submit(fold_on(t, Grid::new(0, 2048), &state)),
            ErrorKind::InvalidArgument,
            &["threads"],
        );

        // What runs in its place waits for the kernel before it, as a later one relies on.
        let (mut graph, first) = t.graph_of(t.kernels.fold(&state, 1))?;
        let (idle, last) =
            (graph.add(fold_on(t, none, &state), &[])?, graph.add(t.kernels.fold(&state, 2), &[])?);
        graph.add_edge(&first, &idle, EdgeKind::Started)?;
        graph.add_edge(&idle, &last, EdgeKind::Programmatic)?;
        let before = state.to_vec()?[0];
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(before, [1, 2])]);
        Ok(())
    });
}

#[test]
fn a_replay_patches_to_and_from_a_block_for_each_of_no_tokens() {
    run(|t| {
        let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
        for is_cooperative in [false, true] {
            let (x, mut plan) =
                (DeviceBuffer::from_slice(&t.context, &[1.0f32; 3])?, Replay::builder(&t.context));
            let tokens = plan.parameter("tokens", 0u32);
            let mut replay = plan.program(|p| {
                [2.0, 3.0].into_iter().try_for_each(|factor| {
                    let (scale, x) = (scale.clone(), x.clone());
                    p.add(move |v| {
                        let tokens = *v.get(tokens)?;
                        // SAFETY: the kernel is told the length of the slice.
                        let launch = unsafe {
                            scale.launch(
                                Grid::new(tokens, 1),
                                (&x.slice(..tokens as usize)?, factor, tokens),
                            )
                        };
                        Ok(if is_cooperative { launch.cooperative() } else { launch })
                    })
                })
            })?;
            replay.launch(&t.stream)?;
            for count in [2, 0, 1] {
                // SAFETY: the slices follow it.
                let applied = unsafe { replay.rebind().set(tokens, count) }.apply()?;
                assert!(matches!(applied, Applied::Patched(2)));
                replay.launch(&t.stream)?;
            }
            assert_eq!(x.to_vec()?, [36.0, 6.0, 1.0]);
        }
        Ok(())
    });
}

#[test]
fn kernels_copies_fills_and_blocks_are_skipped_by_a_patch() {
    run(|t| {
        let (x, source) = (
            DeviceBuffer::<u32>::zeroed(&t.context, 7)?,
            PinnedBuffer::from_slice(&t.context, &[5u32, 6])?,
        );
        let (wide, pinned) = (
            DeviceBuffer::<u64>::zeroed(&t.context, 1)?,
            PinnedBuffer::<u32>::zeroed(&t.context, 2)?,
        );
        let (at, theirs) = (|index| x.slice(index..=index), x.slice(5..)?);
        let operations: [Operation; 6] = [
            t.kernels.fold(&at(0)?, 1).into(),
            Fill::new(&at(1)?, 2)?.into(),
            Transfer::new(&source, &x.slice(2..4)?)?.into(),
            Transfer::new(
                transfer::convert(&PinnedBuffer::from_slice(&t.context, &[9u8])?),
                &at(4)?,
            )?
            .into(),
            Fill::new(&wide, 8)?.into(),
            Transfer::new(&source, &pinned)?.into(),
        ];
        let (mut plan, kernels) = (Replay::builder(&t.context), t.kernels.clone());
        let skips = plan.parameter("skips", 1u8);
        let mut replay = plan.program(|p| {
            for operation in operations {
                p.add(move |v| {
                    v.get(skips).map(|&it| v.skip_if(it > 0)).map(|()| operation.clone())
                })?;
            }
            p.capture("block", move |c, v| {
                v.skip_if(*v.get(skips)? > 0);
                c.submit(Fill::new(&theirs, 1)?)?;
                Ok(kernels.foreign_fold(c, &theirs, 1).map(drop)?)
            })
        })?;
        for (value, expected) in
            [(2, [0; 7]), (0, [1, 2, 5, 6, 9, 4, 1]), (1, [0; 7]), (0, [1, 2, 5, 6, 9, 4, 1])]
        {
            t.stream.submit(Fill::new(&x, 0)?).and(t.stream.submit(Fill::new(&wide, 0)?))?;
            pinned.write()?.fill(0);
            // SAFETY: no kernel depends on it.
            let applied = unsafe { replay.rebind().set(skips, value) }.apply()?;
            assert!(
                matches!(
                    (value, &applied),
                    (2, Applied::Patched(1)) | (0 | 1, Applied::Patched(7))
                ),
                "{applied}"
            );
            replay.launch(&t.stream)?;
            let runs = u32::from(value == 0);
            assert_eq!(
                (x.to_vec()?, wide.to_vec()?[0], pinned.read()?[1]),
                (expected.into(), (8 * runs).into(), 6 * runs)
            );
        }
        Ok(())
    });
}

#[test]
fn a_skipped_output_is_as_the_launch_before_left_it() {
    run(|t| {
        let (state, mut plan) = (t.word(0)?, Replay::builder(&t.context));
        let (skips, output, from) =
            (plan.parameter("skips", 0u8), plan.output::<u32>("state", 1), state.clone());
        let mut replay = plan.program(|p| {
            p.run(t.kernels.fold(&state, 1))?;
            p.add(move |v| {
                v.get(skips)
                    .map(|&it| v.skip_if(it > 0))
                    .and_then(|()| Transfer::new(&from, v.output(output)?))
            })
        })?;
        let mut held = Vec::new();
        for value in [0, 0, 1, 1, 0] {
            // SAFETY: no kernel depends on it.
            unsafe { replay.rebind().set(skips, value) }.apply()?;
            held.push(replay.launch_with_outputs(&t.stream)?.wait()?);
        }
        let read = held.iter().map(|outputs| outputs.read(output).unwrap()[0]);
        assert!(read.eq([1, 2, 2, 2, 5].map(|launches| folded(0, vec![1; launches]))));
        Ok(())
    });
}

#[test]
fn a_host_callback_cannot_be_skipped() {
    run(|t| {
        let built = Replay::builder(&t.context).program(|p| {
            p.add(|v| {
                v.skip_if(true);
                Ok(HostCall::new(|_| Ok(())))
            })
        });
        refused(
            built,
            ErrorKind::Unsupported,
            &["step 0", "can be skipped, and not a host callback"],
        );
        Ok(())
    });
}
