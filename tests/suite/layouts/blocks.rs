//! Batches of many blocks, of any size and alignment.

use std::ops::Range;

use cuda_graph::{
    AnyBuffer,
    transfer::{Batch, safetensors::TensorFile},
};
use cuda_suite::{TempFile, random_bytes, run};
use fastrand::Rng;

use super::case::{Site, buffer, contents, pick};

const ROOM: usize = 3 << 20;

/// Cuts `ROOM` bytes into blocks with gaps, in order.
fn cut(rng: &mut Rng, longest: usize, grain: usize) -> Vec<Range<usize>> {
    let (mut blocks, mut end) = (Vec::new(), 0);
    while blocks.len() < 600 {
        let start = end + grain * rng.usize(..3);
        end = start + rng.usize(..=longest / grain) * grain + usize::from(rng.usize(..9) == 0) * 3;
        if end > ROOM {
            break;
        }
        blocks.push(start..end);
        end = end.next_multiple_of(grain);
    }
    blocks
}

#[test]
fn batches_of_many_blocks_match_a_plain_loop_between_all_places() {
    use Site::*;
    run(|t| {
        let mut rng = Rng::with_seed(11);
        for (longest, grain) in [(40, 1), (3000, 4), (16_384, 16), (200_000, 256)] {
            let (source, before) = (random_bytes(&mut rng, ROOM), random_bytes(&mut rng, ROOM));
            let file = TempFile::with_tensors(&[("all", "U8", &[ROOM], &source)]);
            let in_file = TensorFile::open(&file)?.tensor("all")?.bytes();
            let buffers = |bytes: &[u8]| -> cuda_graph::Result<Vec<AnyBuffer<u8>>> {
                [Device, Device, Pinned, Registered]
                    .map(|it| buffer(t, it, bytes))
                    .into_iter()
                    .collect()
            };
            let (sources, destinations) = (buffers(&source)?, buffers(&before)?);
            // The last destination is ordinary memory.
            let (mut host, mut expected) = (before.clone(), vec![before; destinations.len() + 1]);

            let (mut batch, mut rest, mut skipped) = (Batch::new(), &mut host[..], 0);
            for block in cut(&mut rng, longest, grain) {
                let start = rng.usize(..=(ROOM - block.len()) / grain) * grain;
                let (read, target) = (start..start + block.len(), rng.usize(..expected.len()));
                expected[target][block.clone()].copy_from_slice(&source[read.clone()]);
                let (borrowed, later) = rest[block.start - skipped..].split_at_mut(block.len());
                (rest, skipped) = (later, block.end);
                macro_rules! add {
                    ($source:expr) => {
                        match destinations.get(target) {
                            Some(buffer) => batch.add($source, &buffer.slice(block)?),
                            None => batch.add($source, borrowed),
                        }
                    };
                }
                match rng.usize(..sources.len() + 2) {
                    0 => add!(&source[read]),
                    1 => add!(in_file.clone().slice(0, read)?),
                    index => add!(&sources[index - 2].slice(read)?),
                }?;
            }
            batch.run(pick(&mut rng, &[None, Some(&t.stream)]))?;
            assert!(expected.pop() == Some(host), "blocks of up to {longest}");
            for (buffer, expected) in destinations.iter().zip(expected) {
                assert!(
                    contents(t, buffer)? == expected,
                    "blocks of up to {longest} in {buffer:?}"
                );
            }
        }
        Ok(())
    });
}
