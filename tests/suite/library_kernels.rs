//! The operations that run the library's own kernels. `sanitize` also runs these under racecheck.

use std::{sync::Barrier, thread};

use cuda_graph::{
    Context, DeviceBuffer, Fill, PinnedBuffer, Rows, Transfer,
    handles::{DeviceMemory, PinnedMemory},
    sys::CUresult,
    transfer::{convert, view},
};
use cuda_suite::{run, run_as_12_4, simulator};

use crate::{
    layouts::check_kernels,
    transfers::{check_copies, check_fills},
};

#[test]
fn fills_of_eight_byte_elements_set_exactly_their_range() {
    run(|t| {
        check_fills::<f64, DeviceMemory>(t, -0.1)?;
        check_fills::<[u32; 2], PinnedMemory>(t, [1, 2])
    });
}

#[test]
fn copies_between_pinned_buffers_copy_exactly_their_range() {
    run(check_copies::<PinnedMemory, PinnedMemory>);
}

#[test]
fn each_transfer_kernel_matches_a_plain_loop() {
    run(check_kernels);
}

#[test]
fn describing_and_submitting_them_does_not_wait_for_the_device() {
    run(|t| {
        let source = PinnedBuffer::from_slice(&t.context, &[1u8, 2, 3])?;
        let destination = PinnedBuffer::zeroed(&t.context, 3)?;
        let gate = t.gate()?;
        let again = Context::with_driver(t.context.handle().driver(), 0)?;
        t.stream.submit(Fill::new(&PinnedBuffer::zeroed(&again, 1)?, 1u64)?)?;
        let copy = Transfer::new(&source, &destination)?;
        t.stream.submit(&copy)?;
        t.exec_of(copy)?.0.launch(&t.stream)?;
        assert!(source.try_read()?.is_some() && destination.try_read()?.is_none());
        gate.open();
        assert_eq!(*destination.read()?, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn the_first_copy_of_each_kind_returns_while_another_stream_waits_for_the_host() {
    run(|t| {
        let square = |len| -> cuda_graph::Result<_> {
            let words: Vec<u32> = (0..len * len).map(|index| index as u32).collect();
            view(&DeviceBuffer::from_slice(&t.context, &words)?)?.reshape(&[len, len])
        };
        let floats = DeviceBuffer::<f32>::zeroed(&t.context, 64 * 64)?;
        let converted = view(&floats)?.reshape(&[64, 64])?;
        let (from, to, odd_from, odd_to) = (square(64)?, square(64)?, square(33)?, square(33)?);
        let held = cuda_graph::Stream::non_blocking(&t.context)?;
        let gate = t.gate_on(&held)?;
        for copy in [
            Transfer::new(from.clone().index(1, 0)?, to.clone().index(1, 1)?)?,
            Transfer::new(from.clone().transpose(), &to)?,
            Transfer::new(odd_from.transpose(), &odd_to)?,
            Transfer::new(convert(from.clone().index(1, 0)?), converted.clone().index(1, 1)?)?,
            Transfer::new(convert(from.clone().transpose()), &converted)?,
            Transfer::new(convert(&from), &converted)?,
        ] {
            t.stream.submit(copy)?;
        }
        gate.open();
        assert!(floats.to_vec()?.into_iter().eq((0..64 * 64u16).map(f32::from)));
        Ok(())
    });
}

#[test]
fn an_executable_updates_a_fill_of_rows_on_a_driver_that_cannot() {
    run_as_12_4(|t| {
        let bytes = DeviceBuffer::<u8>::zeroed(&t.context, 6)?;
        let fill = |start: usize, value, count| {
            Fill::rows(&bytes.slice(start..)?, value, Rows { count, width: 1, stride: 3 })
        };
        let (mut exec, node) = t.exec_of(fill(0, 1, 2)?)?;
        assert_eq!(t.after(&exec, &bytes)?, [1, 0, 0, 1, 0, 0]);
        exec.update_node(&node, fill(1, 2, 2)?)?;
        assert_eq!(t.after(&exec, &bytes)?, [1, 2, 0, 1, 2, 0]);
        exec.update(&t.graph_of(fill(2, 3, 2)?)?.0)?;
        assert_eq!(t.after(&exec, &bytes)?, [1, 2, 3, 1, 2, 3]);

        exec.update_node(&node, fill(0, 5, 1)?)?;
        assert_eq!(t.after(&exec, &bytes)?, [5, 2, 3, 1, 2, 3]);

        // A graph's node goes between one row and several, as on a later driver.
        for (before, after, expected) in [(2, 1, [4, 0, 0, 0, 0, 0]), (1, 2, [4, 0, 0, 4, 0, 0])] {
            t.stream.submit(Fill::new(&bytes, 0)?)?;
            let (mut graph, node) = t.graph_of(fill(0, 9, before)?)?;
            graph.update_node(&node, fill(0, 4, after)?)?;
            assert_eq!(t.after(&graph.instantiate()?, &bytes)?, expected);
        }
        Ok(())
    });
}

#[test]
fn threads_that_miss_the_same_kernel_load_it_once() -> cuda_graph::Result<()> {
    const LOAD: &str = "cuModuleLoadDataEx";
    const THREADS: usize = 8;
    let sim = simulator(Default::default());
    (0..8).for_each(|_| sim.fail_next(LOAD, CUresult::CUDA_ERROR_OUT_OF_MEMORY));
    let context = Context::with_driver(sim.driver(), 0)?;
    sim.cancel_failures();

    let (words, start) = (DeviceBuffer::<u64>::zeroed(&context, 1)?, Barrier::new(THREADS));
    let before = sim.calls(LOAD);
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                start.wait();
                drop(Fill::new(&words, 1).unwrap());
            });
        }
    });
    assert_eq!(sim.calls(LOAD) - before, 1);
    Ok(())
}
