//! Partial updates of our own operations.

use cuda_graph::*;
use cuda_suite::{Probe, folded, refused, run};

#[test]
fn a_kernel_keeps_the_arguments_that_are_not_named_and_lets_go_of_the_others() {
    run(|t| {
        let (log, (probe, owner)) = (t.log()?, Probe::new());
        let before = t.device_bytes();
        let (mut graph, node) = t.graph_of(t.kernels.append(&log, &t.word(1)?).keep(owner))?;
        let pinned = PinnedBuffer::from_slice(&t.context, &[2])?;
        // SAFETY: the kernel reads one word from its second argument.
        graph.change_node(&node, unsafe { Change::new().arg::<ConstPtr<u32>>(1, &pinned) })?;
        t.await_device_bytes(before);
        let mut exec = graph.instantiate()?;
        let guard = pinned.write()?;
        refused(exec.launch(&t.stream), ErrorKind::Guarded, &[]);
        // SAFETY: as above.
        exec.change_node(&node, unsafe { Change::new().arg::<ConstPtr<u32>>(1, &t.word(3)?) })?;
        exec.launch(&t.stream)?;
        drop(guard);
        graph.instantiate()?.launch(&t.stream)?;
        probe.assert_held();
        assert_eq!(t.entries(&log)?, [3, 2]);
        Ok(())
    });
}

#[test]
fn a_kernels_grid_scalar_and_function_change_one_at_a_time() {
    run(|t| {
        let (x, state) = (DeviceBuffer::from_slice(&t.context, &[1.0f32; 3])?, t.word(1)?);
        let scale = t.kernels.module.kernel::<(DevicePtr<f32>, f32, u32)>("scale")?;
        let other = cuda_suite::Kernels::load(&t.context)?;
        // SAFETY: each launch scales at most the three elements, or folds one word.
        unsafe {
            let (mut exec, node) = t.exec_of(scale.launch(Grid::new(1, 1), (&x, 2.0, 3)))?;
            exec.change_node(&node, Change::new().grid(Grid::new(1, 2)))?;
            exec.change_node(&node, Change::new().arg::<f32>(1, 5.0))?;
            let outcomes = [
                (Change::new().arg::<u64>(1, 0), "its parameter 1 has 4 bytes, not 8"),
                (Change::new().arg::<u32>(3, 0), "has 3 parameters"),
                (Change::new().grid(Grid::new(1, 0)), "(0, 1, 1) threads"),
                (Change::new().kernel(&other.fold), "`fold` are laid out differently"),
                (Change::new().bytes(4), "it is a kernel, which has no size"),
            ];
            for (change, phrase) in outcomes {
                refused(exec.change_node(&node, change), ErrorKind::InvalidArgument, &[phrase]);
            }
            assert_eq!(t.after(&exec, &x)?, [5.0, 5.0, 1.0]);

            let (mut graph, node) = t.graph_of(t.kernels.fold(&state, 4))?;
            graph.change_node(&node, Change::new().kernel(&other.fold))?;
            drop(other);
            t.context.trim()?;
            assert_eq!(t.after(&graph.instantiate()?, &state)?, [folded(1, [4])]);
        }
        Ok(())
    });
}

#[test]
fn a_copy_shrinks_and_grows_within_its_buffers() {
    run(|t| {
        let (from, to) = (
            DeviceBuffer::from_slice(&t.context, &[1u8, 2, 3, 4])?,
            DeviceBuffer::zeroed(&t.context, 4)?,
        );
        let (mut exec, node) = t.exec_of(Transfer::new(&from.slice(..3)?, &to.slice(..3)?)?)?;
        exec.change_node(&node, Change::new().bytes(1))?;
        assert_eq!(t.after(&exec, &to)?, [1, 0, 0, 0]);
        let outcomes = [
            (Change::new().bytes(4), "span 4 bytes, and the source has 3"),
            (Change::new().bytes(0), "disable the node instead"),
            (Change::new().bytes(3).destination(&to.slice(2..)?), "the destination has 2"),
            (Change::new().bytes(2).destination(&from.slice(1..)?), "overlap"),
            (Change::new().rows(2), "do not fit the source's pitch"),
            (Change::new().value(0u8), "has no value"),
        ];
        for (change, phrase) in outcomes {
            refused(exec.change_node(&node, change), ErrorKind::InvalidArgument, &[phrase]);
        }
        let far = cuda_suite::Rig::foreign()?.word(0)?;
        refused(exec.change_node(&node, Change::new().source(&far)), ErrorKind::WrongContext, &[]);
        exec.change_node(&node, Change::new().bytes(3))?;
        assert_eq!(t.after(&exec, &to)?, [1, 2, 3, 0]);
        Ok(())
    });
}

#[test]
fn an_empty_operation_never_shows_its_scratch_memory() {
    run(|t| {
        let (from, to) = (t.word(1)?, t.word(2)?);
        let (mut graph, copy) = t.graph_of(Transfer::new(&from.slice(..0)?, &to.slice(..0)?)?)?;
        let fill = graph.add(Fill::new(&to.slice(..0)?, 3)?, &[&copy])?;
        for node in [&copy, &fill] {
            refused(
                graph.change_node(node, Change::new().destination(&to)),
                ErrorKind::InvalidArgument,
                &["zero bytes"],
            );
            refused(
                graph.change_node(node, Change::new().bytes(4)),
                ErrorKind::InvalidArgument,
                &["has 0"],
            );
        }
        graph.change_node(&copy, Change::new().source(&from).destination(&to).bytes(4))?;
        assert_eq!(t.after(&graph.instantiate()?, &to)?, [1]);
        Ok(())
    });
}

#[test]
fn fills_and_copies_that_run_as_kernels_change_as_they_were_written() {
    run(|t| {
        let [a, b] =
            [[1u64, 2], [0, 0]].map(|words| PinnedBuffer::from_slice(&t.context, &words).unwrap());
        let (mut graph, fill) = t.graph_of(Fill::new(&a, 3)?)?;
        let copy = graph.add(Transfer::new(&a, &b)?, &[&fill])?;
        let mut exec = graph.instantiate()?;
        exec.change_node(&fill, Change::new().bytes(8).value(u64::MAX))?;
        exec.change_node(&copy, Change::new().destination(&b.slice(1..)?).bytes(8))?;
        refused(
            exec.change_node(&fill, Change::new().value(1u32)),
            ErrorKind::InvalidArgument,
            &["8 bytes and the value 4"],
        );
        refused(
            exec.change_node(&fill, Change::new().bytes(4)),
            ErrorKind::InvalidArgument,
            &["multiples"],
        );
        let pageable = Change::new().pageable_source([0u64]);
        refused(exec.change_node(&copy, pageable), ErrorKind::UpdateRefused, &["runs as a kernel"]);
        exec.launch(&t.stream)?;
        assert_eq!((&*a.read()?, &*b.read()?), (&[u64::MAX, 2][..], &[0, u64::MAX][..]));
        Ok(())
    });
}

#[test]
fn rows_may_interleave_and_not_overlap() {
    run(|t| {
        let bytes = DeviceBuffer::from_slice(&t.context, &[1u8, 2, 3, 4, 5, 6, 7, 8])?;
        let (mut graph, node) = t.graph_of(Transfer::new(&t.word(0)?, &t.word(0)?)?)?;
        let rows = |offset, width| -> Result<_> {
            let change =
                Change::new().source(&bytes).destination(&bytes.slice(offset..)?).bytes(width);
            Ok(change.rows(2).source_pitch(4).destination_pitch(4))
        };
        refused(graph.change_node(&node, rows(1, 2)?), ErrorKind::InvalidArgument, &["overlap"]);
        refused(
            graph.change_node(&node, Change::new().source_pitch(4)),
            ErrorKind::InvalidArgument,
            &["one row has no pitch"],
        );
        graph.change_node(&node, rows(2, 2)?)?;
        assert_eq!(t.after(&graph.instantiate()?, &bytes)?, [1, 2, 1, 2, 5, 6, 5, 6]);
        Ok(())
    });
}
