//! Copies between the device memory of two contexts: what they follow, and where they are refused.

use cuda_graph::{
    DeviceBuffer, ErrorKind, Fill, Graph, PinnedBuffer, Transfer,
    transfer::{Batch, copy, view},
};
use cuda_suite::{Rig, refused, run};

#[test]
fn a_copy_follows_the_work_of_both_contexts() {
    run(|t| {
        let other = t.sibling()?;
        let (source, destination) = (t.word(1)?, other.word(2)?);
        for stream in [None, Some(&t.stream), Some(&other.stream)] {
            for (rig, filled, value, expected) in [(t, &source, 3, 3), (&other, &destination, 4, 3)]
            {
                let gate = rig.gate()?;
                rig.stream.submit(Fill::new(filled, value)?)?;
                gate.open_during(|| copy(&source, &destination, stream))?;
                assert_eq!(destination.to_vec()?, [expected]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_strided_copy_that_is_longer_than_its_temporaries_goes_in_pieces() {
    run(|t| {
        let (other, len) = (t.sibling()?, 17_000);
        let data = Vec::from_iter((0..len).map(|n| [n as u32; 1024]));
        let source = DeviceBuffer::from_slice(&t.context, &data)?;
        let destination = DeviceBuffer::zeroed(&other.context, len)?;
        let (from, to) = (view(&source)?.flip(0)?, view(&destination)?);
        copy(&from, &to, None)?;
        assert!(destination.to_vec()?.iter().eq(data.iter().rev()));
        copy(&to, view(&source)?.flip(0)?, None)?;
        assert!(source.to_vec()? == data);
        Ok(())
    });
}

#[test]
fn only_a_copy_of_device_memory_that_runs_now_can_cross() {
    run(|t| {
        let (other, wrong) = (t.sibling()?, ErrorKind::WrongContext);
        let (source, destination) = (t.word(1)?, other.word(2)?);
        let remedy = ["different contexts", "`copy`"];
        refused(Transfer::new(&source, &destination), wrong, &remedy);
        refused(Batch::new().add(&source, &destination), wrong, &remedy);
        let captured = Graph::capture(&t.context, |capture| {
            Ok(copy(&source, &destination, Some(capture.stream()))?)
        });
        refused(captured, wrong, &remedy);
        refused(copy(&source, &destination, Some(&Rig::foreign()?.stream)), wrong, &["neither"]);
        let pinned = PinnedBuffer::zeroed(&t.context, 1)?;
        refused(copy(&pinned, &destination, None), wrong, &["another context"]);
        assert_eq!(destination.to_vec()?, [2]);
        Ok(())
    });
}
