//! The kinds of node, reading them, and what only executables have.

use cuda_graph::*;
use cuda_suite::{Outcome, Probe, Rig, folded, refused, run};

#[test]
fn an_empty_node_orders_its_neighbours() {
    run(|t| {
        let state = t.word(0)?;
        let (mut graph, first) = t.graph_of(t.kernels.fold(&state, 1))?;
        let gap = graph.add(Operation::empty().label("gap"), &[&first])?;
        graph.add(t.kernels.fold(&state, 2), &[&gap])?;
        t.stream.submit(Operation::empty())?;
        assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(0, [1, 2])]);
        assert_eq!(graph.params(&gap)?, NodeParams::Empty);
        Ok(())
    });
}

#[test]
fn event_nodes_order_a_graph_with_other_streams_and_own_their_events() {
    run(|t| {
        let (state, other) = (t.word(0)?, Stream::new(&t.context)?);
        let [ready, done, spare] = [(); 3].map(|()| Event::new(&t.context).unwrap());
        let (mut graph, wait) = t.graph_of(EventWait::new(&spare))?;
        let step = graph.add(t.kernels.fold(&state, 2), &[&wait])?;
        let record = graph.add(EventRecord::new(&spare), &[&step])?;
        let mut exec = graph.instantiate()?;
        exec.update_node(&wait, EventWait::new(&ready))?;
        exec.update_node(&record, EventRecord::new(&done))?;
        assert_eq!(exec.params(&record)?, NodeParams::EventRecord(done.id()));
        assert_eq!(graph.params(&wait)?, NodeParams::EventWait(spare.id()));

        let gate = t.gate_on(&other)?;
        other.submit(t.kernels.fold(&state, 1))?;
        other.record(&ready)?;
        drop((ready, spare, graph, wait, step, record));
        flush()?;
        exec.launch(&t.stream)?;
        assert!(!done.is_done()?);
        gate.open();
        done.wait()?;
        assert_eq!(state.to_vec()?, [folded(0, [1, 2])]);
        Ok(())
    });
}

fn check_rows<T: Pod + PartialEq + std::fmt::Debug>(t: &Rig, value: T) -> Outcome {
    let rows = Rows { count: 3, width: 2, stride: 5 };
    let expected: Vec<_> =
        (0..13).map(|i| if i > 0 && (i - 1) % 5 < 2 { value } else { T::zeroed() }).collect();
    let [eager, graphed] = [(); 2].map(|()| DeviceBuffer::<T>::zeroed(&t.context, 13).unwrap());
    t.stream.submit(Fill::rows(&eager.slice(1..)?, value, rows)?)?;
    let (exec, _) = t.exec_of(Fill::rows(&graphed.slice(1..)?, value, rows)?)?;
    assert_eq!((t.after(&exec, &graphed)?, eager.to_vec()?), (expected.clone(), expected));
    Ok(())
}

#[test]
fn a_fill_of_rows_leaves_the_gaps_for_every_size_of_element() {
    run(|t| {
        check_rows(t, 7u8)?;
        check_rows(t, 0x1234u16)?;
        check_rows(t, -1.5f32)?;
        check_rows(t, 0x0102_0304_0506_0708u64)
    });
}

#[test]
fn rows_that_do_not_fit_are_refused_and_no_rows_are_nothing() {
    run(|t| {
        let buffer = DeviceBuffer::<u32>::zeroed(&t.context, 11)?;
        let fill =
            |count, width, pitch| Fill::rows(&buffer, 1, Rows { count, width, stride: pitch });
        refused(fill(3, 2, 5), ErrorKind::InvalidArgument, &["span 48 bytes", "has 44"]);
        refused(fill(2, 3, 2), ErrorKind::InvalidArgument, &["overlap"]);
        refused(fill(usize::MAX, 2, usize::MAX), ErrorKind::InvalidArgument, &["has 44"]);
        t.stream.submit(fill(0, 2, 5)?)?;
        t.stream.submit(fill(2, 0, 5)?)?;
        assert_eq!(buffer.to_vec()?, [0; 11]);
        Ok(())
    });
}

#[test]
fn an_executable_moves_a_fill_of_rows_but_does_not_reshape_it() {
    run(|t| {
        let buffer = DeviceBuffer::<u8>::zeroed(&t.context, 8)?;
        let (mut graph, node) =
            t.graph_of(Fill::rows(&buffer, 1, Rows { count: 2, width: 1, stride: 4 })?)?;
        let mut exec = graph.instantiate()?;
        exec.change_node(&node, Change::new().destination(&buffer.slice(1..)?).value(2u8))?;
        graph.change_node(&node, Change::new().bytes(3))?;
        if !t.has_cuda(sys::Version::new(12, 6)) {
            // It runs as a kernel, which takes any shape.
            exec.change_node(&node, Change::new().bytes(3))?;
            assert_eq!(t.after(&exec, &buffer)?, [0, 2, 2, 2, 0, 2, 2, 2]);
            return Ok(());
        }
        let phrases = ["was a fill of 2 rows of 1 bytes", "is now a fill of 2 rows of 3 bytes"];
        refused(
            exec.change_node(&node, Change::new().bytes(3)),
            ErrorKind::UpdateRefused,
            &phrases,
        );
        refused(exec.update(&graph), ErrorKind::UpdateRefused, &phrases);
        assert_eq!(t.after(&exec, &buffer)?, [0, 2, 0, 0, 0, 2, 0, 0]);
        assert_eq!(t.after(&graph.instantiate()?, &buffer)?, [1, 1, 1, 0, 1, 1, 1, 0]);
        Ok(())
    });
}

#[test]
fn params_say_what_a_node_does() {
    run(|t| {
        let (word, pinned) = (t.word(0)?, PinnedBuffer::<u32>::zeroed(&t.context, 1)?);
        let (mut graph, kernel) = t.graph_of(t.kernels.fold(&word, 7))?;
        let NodeParams::Kernel(params) = graph.params(&kernel)? else { panic!() };
        assert_eq!(
            (&*params.name, params.grid, params.is_cooperative),
            ("fold", Grid::new(1, 1), false)
        );
        assert_eq!(params.args, [&word.address().to_ne_bytes()[..], &7u32.to_ne_bytes()]);

        let copy = graph.add(Transfer::new(&pinned, &word)?, &[])?;
        let expected =
            format!("copy 4 B from H {:#x} to D {:#x}", pinned.address(), word.address());
        assert_eq!(graph.params(&copy)?.to_string(), expected);

        // It runs as a kernel, and reads as it was written.
        let fill = graph.add(Fill::new(&DeviceBuffer::zeroed(&t.context, 3)?, u64::MAX)?, &[])?;
        let NodeParams::Fill(params) = graph.params(&fill)? else { panic!() };
        assert_eq!(
            (params.value, params.element_bytes, params.bytes, params.rows),
            (u64::MAX, 8, 24, 1)
        );
        let host = graph.add(HostCall::new(|_| Ok(())), &[])?;
        assert_eq!(graph.params(&host)?, NodeParams::HostCall);
        Ok(())
    });
}

#[test]
fn dot_shows_labels_edges_and_children() {
    run(|t| {
        let state = t.word(0)?;
        let (mut graph, first) = t.graph_of(t.kernels.fold(&state, 1).label("say \"a\\b\""))?;
        let child = t.graph_of(Operation::empty())?.0.label("inner");
        graph.embed(&child, &[&first])?;
        let expected = r#"digraph "outer" {
  node [shape=box];
  n0 [label="say \"a\\b\"\nkernel fold, (1, 1, 1) x (1, 1, 1)"];
  n1 [label="inner\nchild graph"];
  n0 -> n1;
  subgraph cluster_1 {
    label="inner";
    n2 [label="node 2\nempty"];
  }
}
"#;
        assert_eq!(graph.label("outer").to_dot()?, expected);
        Ok(())
    });
}

#[test]
fn a_disabled_node_is_skipped_unguarded_and_stays_so_through_updates() {
    run(|t| {
        let (state, pinned, (probe, owner)) =
            (t.word(0)?, PinnedBuffer::zeroed(&t.context, 1)?, Probe::new());
        let (mut graph, step) = t.graph_of(t.kernels.fold(&state, 1))?;
        let copy = graph.add(Transfer::new(&state, &pinned)?, &[&step])?;
        let host = graph.add(HostCall::new(|_| Ok(())).label("log"), &[&copy])?;
        let mut exec = graph.instantiate()?;
        refused(
            exec.set_enabled(&host, false),
            ErrorKind::InvalidArgument,
            &["disable node `log`", "a host callback"],
        );

        exec.set_enabled(&copy, false)?;
        let guard = pinned.write()?;
        exec.update(&graph)?;
        exec.update_node(&copy, Transfer::new(&state, &pinned)?.keep(owner))?;
        assert_eq!(
            (t.after(&exec, &state)?, guard[0], exec.is_enabled(&copy)?),
            (vec![1], 0, false)
        );
        probe.assert_held();

        exec.set_enabled(&copy, true)?;
        refused(exec.launch(&t.stream), ErrorKind::Guarded, &[]);
        drop(guard);
        exec.set_enabled(&step, false)?;
        assert_eq!((t.after(&exec, &state)?, pinned.read()?[0]), (vec![1], 1));
        Ok(())
    });
}

#[test]
fn an_upload_runs_nothing() {
    run(|t| {
        let state = t.word(0)?;
        let (graph, _) = t.graph_of(t.kernels.fold(&state, 1))?;
        let exec = graph.instantiate_with(InstantiateOptions::new().upload(&t.stream))?;
        exec.upload(&t.stream)?;
        assert_eq!((state.to_vec()?, t.after(&exec, &state)?), (vec![0], vec![1]));
        refused(
            exec.upload(&Rig::foreign()?.stream),
            ErrorKind::WrongContext,
            &["upload", "the stream"],
        );
        Ok(())
    });
}

#[test]
fn a_failed_instantiation_names_the_node_and_the_reason() {
    run(|t| {
        let (state, for_device) = (t.word(0)?, InstantiateOptions::new().device_launch());
        let (mut graph, step) = t.graph_of(t.kernels.fold(&state, 1))?;
        assert_eq!(t.after(&graph.instantiate_with(for_device.clone())?, &state)?, [1]);
        graph.add(HostCall::new(|_| Ok(())).label("log"), &[&step])?;
        let phrases = ["instantiate a graph", "not supported there", "node `log`, a host callback"];
        let error = refused(graph.instantiate_with(for_device), ErrorKind::Driver, &phrases);
        assert_eq!(error.label(), Some("log"));
        Ok(())
    });
}

#[test]
fn a_branching_executable_of_every_kind_of_node_lets_go_while_the_device_is_busy() {
    run(|t| {
        let (hopper, other) =
            (cuda_suite::Hopper::load(&t.context)?, Stream::non_blocking(&t.context)?);
        let (words, event) =
            (DeviceBuffer::<u32>::zeroed(&t.context, 16)?, Event::new(&t.context)?);
        let (probes, owners): (Vec<_>, Vec<_>) = (0..8).map(|_| Probe::new()).unzip();
        let child = t.captured_copy(&words.slice(..1)?, &words.slice(1..2)?, 4)?.0;
        let operations: [Operation; 8] = [
            hopper.report("cluster_size", Grid::new(2, 1).with_cluster(2), &t.word(0)?)?.into(),
            t.kernels.fold(&t.word(0)?, 1).cooperative().priority(Priority(1)).into(),
            Fill::rows(&words.slice(4..)?, 1, Rows { count: 2, width: 1, stride: 4 })?.into(),
            Transfer::snapshot(&[1], &t.word(0)?)?.into(),
            HostCall::new(|_| Ok(())).into(),
            EventWait::new(&event).into(),
            EventRecord::new(&event).into(),
            Operation::empty(),
        ];
        let (mut graph, root) = t.graph_of(Operation::empty())?;
        let mut last = graph.embed(&child, &[&root])?;
        for (operation, owner) in operations.into_iter().zip(owners) {
            last = graph.add(operation.keep(owner), &[&last])?;
        }
        let side = graph.add(t.kernels.fold(&t.word(0)?, 1), &[&root])?;
        graph.add(t.kernels.fold(&t.word(0)?, 1), &[&last, &side])?;
        let exec = graph.instantiate()?;
        exec.launch(&t.stream)?;
        t.stream.synchronize()?;

        let gate = t.gate_on(&other)?;
        drop((graph, root, last, side, exec));
        probes.iter().for_each(Probe::assert_cleaned_up);
        gate.open();
        Ok(other.synchronize()?)
    });
}
