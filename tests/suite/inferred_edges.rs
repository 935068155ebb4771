//! The edges that a program's statements get, and when a rebind needs more.

use std::sync::Arc;

use cuda_graph::{
    flow::{BufferList, Label},
    *,
};
use cuda_suite::{
    PTX, RawMemory, Rig, assert_says, edges_of, eventually, folded, mixed, refused, run,
    run_without_races,
};

fn words<const N: usize>(t: &Rig) -> [DeviceBuffer<u32>; N] {
    std::array::from_fn(|index| t.word(index as u32).unwrap())
}

/// Each with its reason, but for an address.
fn edges(replay: &Replay) -> Vec<String> {
    let edges = edges_of(&replay.to_dot().unwrap()).into_iter();
    let mut edges = Vec::from_iter(
        edges.map(|(from, to, why)| format!("{from}>{to} {}", why.split(" of 0x").next().unwrap())),
    );
    edges.sort();
    edges
}

#[test]
fn statements_keep_only_the_edges_that_their_accesses_need() {
    run_without_races(|t| {
        let ([x, q, k], mix) =
            (words(t), |out, input| Operation::from(t.kernels.mix(out, input, 1, 0)));
        let steps = [
            Fill::new(&x, 5)?.into(),
            mix(&q, &x),
            mix(&k, &x),
            mix(&q, &k),
            Fill::new(&x, 0)?.into(),
        ];
        let mut replay = t.program_of(steps.clone())?;
        let expected = [
            "0>1 read after write",
            "0>2 read after write",
            "1>3 write after write",
            "1>4 write after read",
            "2>3 read after write",
            "2>4 write after read",
        ];
        assert_eq!(edges(&replay), expected);
        replay.launch(&t.stream)?;
        assert_eq!(q.to_vec()?, [1 + 5 + (2 + 5)]);

        let plain = Replay::builder(&t.context).optimize(false);
        let plain = plain.program(|p| steps.iter().try_for_each(|step| p.run(step)))?;
        assert_eq!(
            edges(&plain),
            [0, 1, 2, 3].map(|from| format!("{from}>{} not optimized", from + 1))
        );
        Ok(())
    });
}

#[test]
fn slices_conflict_only_where_they_overlap_and_borrowings_by_address() {
    run(|t| {
        let all = DeviceBuffer::<u32>::zeroed(&t.context, 8)?;
        // SAFETY: it holds the buffer that has these elements.
        let tail = unsafe {
            DeviceBuffer::<u32>::from_raw(
                &t.context,
                all.address() + 28,
                1,
                Custody::Borrowed(all.clone()),
            )
        }?;
        let fills =
            [all.slice(..4)?, all.slice(4..)?, tail].map(|it| Fill::new(&it, 1).unwrap().into());
        assert_eq!(edges(&t.program_of(fills)?), ["1>2 write after write"]);
        Ok(())
    });
}

#[test]
fn work_whose_accesses_are_unknown_is_a_barrier() {
    run(|t| {
        let ([a, b, c, d], event) = (words(t), Event::new(&t.context)?);
        let fold = |word| Operation::from(t.kernels.fold(word, 1));
        let nothing = t.kernels.module.kernel::<()>("nothing")?;
        let unknown = [
            fold(&c).keep(Arc::new(())),
            EventRecord::new(&event).into(),
            HostCall::new(|_| Ok(())).into(),
            Operation::empty(),
            // SAFETY: it touches nothing.
            unsafe { nothing.launch(Grid::new(1, 1), ()) }.into(),
        ];
        let expected = ["0>2 barrier", "1>2 barrier", "2>3 barrier"];
        for barrier in unknown {
            assert_eq!(edges(&t.program_of([fold(&a), fold(&b), barrier, fold(&d)])?), expected);
        }
        let kernels = t.kernels.clone();
        let foreign = Replay::builder(&t.context).program(|p| {
            p.run(fold(&a)).and(p.run(fold(&b)))?;
            let c = c.clone();
            p.capture("theirs", move |capture, _| {
                Ok(kernels.foreign_fold(capture, &c, 1).map(drop)?)
            })?;
            p.run(fold(&d))
        })?;
        assert_eq!(edges(&foreign), expected);
        Ok(())
    });
}

#[test]
fn the_kernels_of_a_module_with_variables_stay_in_order() {
    run(|t| {
        let count = ".visible .global .u32 count;\n.visible .entry bump() { red.global.add.u32 [count], 1; ret; }";
        let module = Module::from_ptx(&t.context, &format!("{PTX}\n{count}"))?;
        let (fold, [a, b, c]) = (module.kernel::<(DevicePtr<u32>, u32)>("fold")?, words(t));
        // SAFETY: one thread touches the one element.
        let theirs = |word| unsafe { fold.launch(Grid::new(1, 1), (word, 1)) }.into();
        let replay = t.program_of([theirs(&a), t.kernels.fold(&b, 1).into(), theirs(&c)])?;
        assert_eq!(edges(&replay), ["0>2 write after write of a module's variables"]);
        Ok(())
    });
}

#[test]
fn the_librarys_work_on_what_could_be_a_modules_variable_stays_in_order_with_all_kernels() {
    run(|t| {
        let ([a, b, c], memory) = (words(t), RawMemory::new(t, &[0; 4])?);
        // SAFETY: the word is all of that memory.
        let variable = unsafe { memory.borrow::<u32>(t, 0, 1) }?;
        let fold = |word| Operation::from(t.kernels.fold(word, 1));
        let converted = transfer::convert(&variable);
        let uses: [Operation; 4] = [
            Fill::new(&variable, 1)?.into(),
            Transfer::new(&c, &variable)?.into(),
            Transfer::new(&variable, &c)?.into(),
            Transfer::new(converted, &DeviceBuffer::<f32>::zeroed(&t.context, 1)?)?.into(),
        ];
        for step in uses {
            let replay = t.program_of([fold(&a), step, fold(&b)])?;
            assert_eq!(edges(&replay), ["0>1 barrier", "1>2 barrier"]);
            assert_says(&replay, &["could be a module's variable"]);
        }
        assert_eq!(edges(&t.program_of([fold(&a), fold(&variable), fold(&b)])?), [""; 0]);

        for (word, waits) in [(&variable, true), (&c, false)] {
            let tested = Replay::builder(&t.context)
                .program(|p| p.run(fold(&a)).and(p.if_then(word, |p| p.run(fold(&b)))))?;
            assert_eq!(tested.to_text().contains("[c0=w0] after 0"), waits);
        }
        Ok(())
    });
}

#[test]
fn nothing_runs_beside_a_conditional_node() {
    run(|t| {
        let [a, b, c, word] = words(t);
        let fold = |p: &mut flow::Sequence, it| p.run(t.kernels.fold(it, 1));
        type Statement<'a> = &'a dyn Fn(&mut flow::Sequence) -> Result<()>;
        // No gate can skip it.
        let cooperative = t.kernels.fold(&word, 1).cooperative();
        let statements: [Statement; 4] = [
            &|p| fold(p, &a),
            &|p| fold(p, &b),
            &|p| p.if_then(&word, |p| p.run(&cooperative)),
            &|p| fold(p, &c),
        ];
        let in_turn = Replay::builder(&t.context)
            .program(|p| statements.iter().try_for_each(|statement| statement(p)))?;
        let as_branches = Replay::builder(&t.context)
            .program(|p| p.parallel(|all| statements.iter().try_for_each(|it| all.branch(it))))?;
        for mut replay in [in_turn, as_branches] {
            assert_eq!(
                edges(&replay),
                ["0>3 barrier", "1>3 barrier", "2>3 barrier", "3>6 barrier"]
            );
            replay.launch(&t.stream)?;
        }
        for (word, first) in [a, b, c, word].iter().zip(0..) {
            assert_eq!(word.to_vec()?, [folded(first, [1, 1])]);
        }
        Ok(())
    });
}

#[test]
fn a_region_has_at_most_four_branches() {
    run(|t| {
        let all = words::<6>(t);
        let replay = t.program_of(all.iter().map(|word| t.kernels.fold(word, 1).into()))?;
        assert_eq!(edges(&replay), ["0>4 limit on branches", "1>5 limit on branches"]);
        Ok(())
    });
}

#[test]
fn parallel_branches_and_given_edges_stay_as_they_are_written() {
    run(|t| {
        let ([a, b], mut plan) = (words(t), Replay::builder(&t.context));
        let fill = |word: &DeviceBuffer<u32>| {
            let word = word.clone();
            move |_: &Values| Fill::new(&word, 7)
        };
        let first = plan.add(fill(&a), &[]);
        plan.add(fill(&b), &[first, first]);
        let mut replay = plan.program(|p| {
            p.parallel(|all| (0..2).try_for_each(|_| all.branch(|p| p.add(fill(&a)))))
        })?;
        assert_eq!(edges(&replay), ["0>1 given", "1>2 write after write", "1>3 write after write"]);
        replay.launch(&t.stream)?;
        assert_eq!((a.to_vec()?, b.to_vec()?), (vec![7], vec![7]));
        Ok(())
    });
}

#[test]
fn a_rebind_that_makes_steps_alias_adds_an_edge_once() {
    run_without_races(|t| {
        let ([a, b, c], mut plan) = (words(t), Replay::builder(&t.context));
        let (x, kernels) = (plan.parameter("x", b.clone()), t.kernels.clone());
        let mut replay = plan.program(|p| {
            p.run(t.kernels.mix(&a, &a, 1, 3))?;
            p.add(move |v| Ok(kernels.fold(v.get(x)?, 1)))
        })?;
        assert!(matches!(replay.rebind().swap(x, &c).apply()?, Applied::Patched(1)));
        replay.allow_rebuilds(false);
        refused(
            replay.rebind().swap(x, &a).apply(),
            ErrorKind::UpdateRefused,
            &["same memory", "`allow_rebuilds`"],
        );
        assert!(edges(&replay).is_empty() && *replay.get(x)? == c);

        replay.allow_rebuilds(true);
        assert!(matches!(replay.rebind().swap(x, &a).apply()?, Applied::Rebuilt(Reason::NewEdges)));
        replay.launch(&t.stream)?;
        assert_eq!(
            (a.to_vec()?, c.to_vec()?),
            (vec![folded(mixed(&[0], &[0], 1, 3)[0], [1])], vec![2])
        );
        for buffer in [&b, &a, &c] {
            assert!(matches!(replay.rebind().swap(x, buffer).apply()?, Applied::Patched(1)));
        }
        assert_eq!(edges(&replay), ["0>1 needed by earlier values"]);
        Ok(())
    });
}

#[test]
fn buffers_that_change_places_in_many_steps_are_patched() {
    run_without_races(|t| {
        let ([a, b], mut plan) = (words(t), Replay::builder(&t.context));
        let both = plan.parameter("both", BufferList::from(vec![a.clone(), b.clone()]));
        let mut replay = plan.program(|p| {
            (0..600).try_for_each(|step| {
                let kernels = t.kernels.clone();
                p.add(move |v| Ok(kernels.fold(&v.get(both)?[step % 2], step as u32)))
            })
        })?;
        let swap = |replay: &mut Replay, list: &[&DeviceBuffer<u32>]| {
            replay.rebind().swap(both, &list.iter().copied().cloned().collect()).apply()
        };
        assert!(matches!(swap(&mut replay, &[&b, &a])?, Applied::Patched(600)));
        refused(
            swap(&mut replay, &[&a]),
            ErrorKind::InvalidArgument,
            &["`both` has 2 buffers and the new list 1"],
        );
        let long = DeviceBuffer::zeroed(&t.context, 2)?;
        refused(
            swap(&mut replay, &[&a, &long]),
            ErrorKind::InvalidArgument,
            &["at index 1 has 1 elements"],
        );
        assert!(matches!(swap(&mut replay, &[&b, &b])?, Applied::Rebuilt(Reason::NewEdges)));
        replay.launch(&t.stream)?;
        assert_eq!(b.to_vec()?, [folded(1, 0..600)]);
        Ok(())
    });
}

#[test]
fn a_program_prints_as_text_with_labels_kept_on_their_lines() {
    run(|t| {
        let [x, flag] = words(t);
        let replay = Replay::builder(&t.context).program(|p| {
            let (sum, (kernels, x)) = (p.scratch::<u32>("sum", 1), (t.kernels.clone(), x.clone()));
            p.add(move |v| Ok(kernels.mix(&x, &v.scratch(sum)?, 1, 0).label("two\nlines")))?;
            p.resume_point(Label(0))?;
            p.if_then(&flag, |p| p.run(t.kernels.fold(&flag, 1).cooperative()))
        })?;
        let text = r#"scratch "sum": 4 B at 0 of the arena
0: s0  // "zero sum"
1: s1 after 0  // "two\nlines"; read after write of `sum`
3: [c0=w0]
4: if c0 after 1, 3 {  // barrier; barrier
  2: s2
}
"#;
        assert_eq!(replay.to_text(), text);
        Ok(())
    });
}

#[test]
fn empty_fills_and_copies_have_the_edges_that_they_need_once_they_grow() {
    run(|t| {
        let ([a, b], mut plan) = (words(t), Replay::builder(&t.context));
        let (len, [filled, from, to]) =
            (plan.parameter("len", 0usize), [&a, &a, &b].map(Clone::clone));
        let mut replay = plan.program(|p| {
            p.add(move |v| Fill::new(&filled.slice(..*v.get(len)?)?, 7))?;
            p.add(move |v| Transfer::new(&from.slice(..*v.get(len)?)?, &to.slice(..*v.get(len)?)?))
        })?;
        replay.allow_rebuilds(false);
        // SAFETY: there is no kernel.
        unsafe { replay.rebind().set(len, 1) }.apply()?;
        replay.launch(&t.stream)?;
        assert_eq!(b.to_vec()?, [7]);
        Ok(())
    });
}

#[test]
fn a_flag_that_the_host_raises_during_the_last_pass_yields() {
    run(|t| {
        let ([flag, count, state], side) = (words(t), Stream::non_blocking(&t.context)?);
        let flags = DeviceBuffer::<u32>::zeroed(&t.context, 2)?;
        let hold = t.kernels.module.kernel::<(DevicePtr<u32>,)>("hold")?;
        let mut replay = Replay::builder(&t.context).program(|p| {
            p.checkpoint(Label(0), &flag, |p| {
                p.do_while(&count, |p| {
                    // SAFETY: the kernel uses two words.
                    p.run(t.kernels.count_down(&count)).and(
                        p.run(unsafe { hold.launch(Grid::new(1, 1), (&flags,)) }.reads(&count)),
                    )
                })
            })?;
            p.run(t.kernels.fold(&state, 1))
        })?;
        let launch = replay.launch_with_outputs(&t.stream)?;
        eventually("the pass has begun", || count.peek().unwrap() == [0]);
        side.submit(Fill::new(&flag, 1)?).and(side.submit(Fill::new(&flags.slice(..1)?, 1)?))?;
        assert_eq!(
            (launch.wait()?.status()?, state.to_vec()?),
            (flow::Status::Yielded(Label(0)), vec![2])
        );
        Ok(())
    });
}
