//! The profiler: its counts, its critical path and its three printed forms. The benchmarks check its times.

use std::time::Duration;

use cuda_graph::{
    debug::Profile,
    flow::{Label, Predicate, Status},
    *,
};
use cuda_suite::{Rig, folded, refused, run};
use serde_json::Value;

/// The runs of the steps that have labels.
fn runs(profile: &Profile) -> Vec<(&str, u64)> {
    let labelled =
        profile.steps().iter().filter_map(|it| Some((it.name.split_once(": ")?.0, it.runs)));
    labelled.filter(|it| it.0 != "zero pass").collect()
}

/// Takes a millisecond.
fn slow(t: &Rig, word: &DeviceBuffer<u32>) -> Result<Launch> {
    let kernel = t.kernels.module.kernel::<(DevicePtr<u32>,)>("count_down_slowly")?;
    // SAFETY: one thread touches the first element.
    Ok(unsafe { kernel.launch(Grid::new(1, 1), (word,)) })
}

/// Each slice's track, name, start and end in nanoseconds.
fn slices(profile: &Profile) -> Vec<(u64, String, u64, u64)> {
    let mut text = Vec::new();
    profile.write_trace(&mut text).unwrap();
    let trace: Value = serde_json::from_slice(&text).unwrap();
    let slice = |event: &Value| {
        let [start, length] =
            ["ts", "dur"].map(|it| (event[it].as_f64().unwrap() * 1e3).round() as u64);
        (
            event["tid"].as_u64().unwrap(),
            event["name"].as_str().unwrap().into(),
            start,
            start + length,
        )
    };
    trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["ph"] == "X")
        .map(slice)
        .collect()
}

#[test]
fn each_step_is_counted_within_loops_branches_and_blocks_and_across_resumes() {
    for optimizes in [true, false] {
        run(|t| {
            let (state, log, flag, runs_of_mark) = (t.word(0)?, t.log()?, t.word(0)?, t.word(0)?);
            let fold = |value, label| t.kernels.fold(&state, value).label(label);
            let (block, skipped) =
                ([t.kernels.fold(&state, 5), t.kernels.fold(&state, 6)], fold(9, "skipped"));
            let mut replay = Replay::builder(&t.context).optimize(optimizes).program(|p| {
                p.run(fold(1, "start"))?;
                p.repeat(3, |p| {
                    let pass = p.pass()?;
                    p.repeat(5, |p| p.run(fold(2, "inner")))?;
                    p.if_else(
                        Predicate::equal(pass, 1),
                        |p| p.run(fold(3, "then")),
                        |p| p.run(fold(4, "else")),
                    )?;
                    p.run(t.kernels.mark((&log, 0), (&runs_of_mark, 2), &flag).label("mark"))?;
                    p.checkpoint(Label(0), &flag, |p| {
                        p.capture("block", move |c, _| {
                            Ok(block.iter().try_for_each(|it| c.stream().submit(it))?)
                        })
                    })?;
                    p.if_then(Predicate::equal(pass, 3), |p| p.run(fold(8, "never")))
                })?;
                p.add(move |v| {
                    v.skip_if(true);
                    Ok(skipped.clone())
                })
            })?;
            let text = replay.to_text();
            let (profile, (status, _)) =
                replay.profile(|it| it.run(&t.stream, |_, _, _| Ok(())))?;
            let expected = [
                ("start", 1),
                ("inner", 15),
                ("then", 1),
                ("else", 2),
                ("mark", 3),
                ("block", 3),
                ("block", 3),
                ("never", 0),
                ("skipped", 0),
            ];
            assert_eq!(
                (status, profile.launches(), runs(&profile)),
                (Status::Done, 2, expected.into())
            );
            let parts = profile.steps().iter().filter(|it| it.node.is_some());
            assert_eq!(
                Vec::from_iter(parts.map(|it| (it.node, &*it.name))),
                [0, 1].map(|it| (Some(it), "block: fold"))
            );
            assert!(
                profile.steps().iter().all(|it| (it.runs > 0) == (it.total > Duration::ZERO)),
                "{profile}"
            );

            // The trace has the same runs and times as the totals.
            let slices = slices(&profile);
            let total = slices
                .iter()
                .filter(|it| it.1 != "launch")
                .map(|it| Duration::from_nanos(it.3 - it.2));
            assert_eq!(total.sum::<Duration>(), profile.steps().iter().map(|it| it.total).sum());
            assert_eq!(
                slices.len() as u64,
                2 + profile.steps().iter().map(|it| it.runs).sum::<u64>()
            );

            replay.launch(&t.stream)?;
            let pass = |branch| [2, 2, 2, 2, 2, branch, 5, 6];
            let launch = [&[1][..], &pass(4), &pass(3), &pass(4)].concat();
            assert_eq!(
                (state.to_vec()?, replay.to_text()),
                (vec![folded(0, launch.repeat(2))], text)
            );
            Ok(())
        });
    }
}

#[test]
fn the_critical_path_takes_the_slowest_branch_which_the_table_and_the_drawing_show() {
    run(|t| {
        let words = DeviceBuffer::<u32>::zeroed(&t.context, 2)?;
        let (left, right) = (words.slice(..1)?, words.slice(1..)?);
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.run(Fill::new(&words, 99)?.label("start"))?;
            p.run(t.kernels.fold(&left, 1).label("quick"))?;
            (0..50).try_for_each(|_| p.run(slow(t, &right)?))?;
            p.run(t.kernels.fold(&words, 1).label("end"))
        })?;
        let (profile, ()) = replay.profile(|it| it.launch(&t.stream))?;
        // The simulator runs one kernel at a time, so the time of one branch can take in the other's.
        let (quick, slow) = (&profile.steps()[1], &profile.steps()[2..52]);
        let is_slower = slow.iter().map(|it| it.total).sum::<Duration>() > quick.total;
        assert!(
            quick.is_critical != is_slower && slow.iter().all(|it| it.is_critical == is_slower),
            "{profile}"
        );
        // Each of those kernels watches the clock for that long.
        assert!(slow.iter().all(|it| it.mean() >= Duration::from_millis(1)), "{profile}");
        assert!(profile.elapsed() >= Duration::from_millis(50));

        let table = profile.to_string();
        let rows = Vec::from_iter(table.lines().map(|it| Vec::from_iter(it.split_whitespace())));
        assert_eq!((&rows[1][..3], rows[2][0] == "*"), (&["*", "s0", "1"][..], quick.is_critical));
        let dot = profile.to_dot(&replay)?;
        let is_bold =
            |label| dot.lines().any(|it| it.contains(label) && it.ends_with("penwidth=3];"));
        assert_eq!(["quick", "slowly", "end"].map(is_bold), [!is_slower, is_slower, true], "{dot}");
        assert!(dot.contains("fillcolor=\"#ff5050\"") && !replay.to_dot()?.contains("fillcolor"));
        refused(profile.to_dot(&t.program_of([])?), ErrorKind::WrongGraph, &["another replay"]);

        let slices = slices(&profile);
        let overlap = |(a, b): (&(u64, _, u64, u64), &(u64, _, u64, u64))| a.0 == b.0 && b.2 < a.3;
        assert!(
            !slices
                .iter()
                .enumerate()
                .flat_map(|(at, a)| slices[at + 1..].iter().map(move |b| (a, b)))
                .any(overlap)
        );
        Ok(())
    });
}

#[test]
fn a_profile_follows_rebinds_inputs_and_launches_that_are_queued_on_other_streams() {
    run(|t| {
        let (mut plan, state, other) =
            (Replay::builder(&t.context), t.word(0)?, Stream::new(&t.context)?);
        let (value, input) = (plan.parameter("value", 0u32), plan.input::<u32>("input", 1));
        let (kernels, theirs, output) =
            (t.kernels.clone(), state.clone(), plan.output::<u32>("output", 1));
        let mut replay = plan.program(|p| {
            p.add(move |v| {
                v.skip_if(*v.get(value)? == 2);
                Ok(kernels.fold(&theirs, *v.get(value)?).label("fold"))
            })?;
            p.add(move |v| Ok(Transfer::new(v.input(input)?, v.output(output)?)?.label("echo")))?;
            p.checkpoint(Label(0), &t.word(0)?, |_| Ok(()))
        })?;
        let mut launches = Vec::new();
        let (profile, ()) = replay.profile(|replay| {
            let _gate = t.gate()?;
            (1..=4).try_for_each(|number| {
                // SAFETY: the kernel takes any value.
                unsafe { replay.rebind().set(value, number) }.apply()?;
                replay.write(input, &[10 * number])?;
                replay
                    .launch_with_outputs(if number < 3 { &t.stream } else { &other })
                    .map(|it| launches.push(it))
            })
        })?;
        assert_eq!((profile.launches(), runs(&profile)), (4, vec![("fold", 3), ("echo", 4)]));
        for (launch, expected) in launches.into_iter().zip([10, 20, 30, 40]) {
            assert_eq!(*launch.wait()?.read(output)?, [expected]);
        }
        assert_eq!(state.to_vec()?, [folded(0, [1, 3, 4])]);
        Ok(())
    });
}

#[test]
fn a_label_stays_text_in_the_trace_and_the_table() {
    run(|t| {
        const LABEL: &str = "\"},{\\ \n\u{1}é";
        let mut replay = t.program_of([t.kernels.fold(&t.word(0)?, 1).label(LABEL).into()])?;
        let (profile, ()) = replay.profile(|it| it.launch(&t.stream))?;
        assert_eq!(
            Vec::from_iter(slices(&profile).into_iter().map(|it| it.1)),
            ["launch".into(), format!("{LABEL}: fold")]
        );
        assert_eq!(profile.to_string().lines().count(), 3);
        Ok(())
    });
}

#[test]
fn a_profile_that_fails_or_launches_nothing_leaves_the_replay_as_it_was() {
    run(|t| {
        let state = t.word(0)?;
        let mut replay = t.program_of([t.kernels.fold(&state, 1).label("fold").into()])?;
        let held = t.device_bytes();
        let failed =
            replay.profile(|it| it.launch(&t.stream).and(it.set_checking(debug::Checking::Faults)));
        refused(failed, ErrorKind::InvalidArgument, &["being profiled"]);
        let (empty, ()) = replay.profile(|_| Ok(()))?;
        assert_eq!(
            (empty.launches(), runs(&empty), slices(&empty).len()),
            (0, vec![("fold", 0)], 0)
        );
        replay.launch(&t.stream)?;
        assert_eq!(state.to_vec()?, [folded(0, [1, 1])]);
        t.await_device_bytes(held);
        Ok(())
    });
}
