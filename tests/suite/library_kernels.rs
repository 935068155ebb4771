//! The operations that run the library's own kernels. `sanitize` also runs these under racecheck.

use cuda_graph::{
    Context, Fill, PinnedBuffer, Transfer,
    handles::{DeviceMemory, PinnedMemory},
};
use cuda_suite::run;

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
