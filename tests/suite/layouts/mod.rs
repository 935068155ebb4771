//! Seeded random copies against a plain loop: every layout, pair of places and way of running.

mod blocks;
mod case;

use cuda_graph::{
    Context, ErrorKind, Transfer,
    transfer::{Dynamic, ElementType, F8Overflow, View, convert},
};
use cuda_sim::Options;
use cuda_suite::{Outcome, Rig, on_sim, random_bytes, refused, run};
use fastrand::Rng;

use self::case::{Case, Side, Site, Way, buffer, contents, pick};

/// Runs `rounds` cases of about `len` elements for each pair of places, in each way that they allow. They copy whole
/// views, or else runs by linear index.
fn check_every_route(seed: u64, rounds: usize, len: usize, is_whole: bool) {
    use Site::*;
    run(|t| {
        let mut rng = Rng::with_seed(seed);
        for from in [Device, Pinned, Borrowed, Scoped, Taken, File] {
            for to in [Device, Pinned, Borrowed, Scoped, Taken] {
                let mut ways = vec![Way::Blocking, Way::Stream];
                ways.extend(is_whole.then_some(Way::Batch));
                if matches!((from, to), (Device | Pinned | Borrowed | File, Device | Pinned)) {
                    ways.push(Way::Captured);
                    ways.extend((is_whole && matches!(from, Device | Pinned)).then_some(Way::Node));
                }
                for &way in ways.iter().cycle().take(rounds * ways.len()) {
                    let sites = [from, to].map(|site| {
                        if site == Pinned && rng.usize(..4) == 0 { Registered } else { site }
                    });
                    let case = Case::random(&mut rng, way, len);
                    let case = if is_whole { case } else { case.by_linear_index(&mut rng, len) };
                    case.check(t, &mut rng, sites)?;
                }
            }
        }
        Ok(())
    });
}

#[test]
fn small_copies_match_a_plain_loop_on_every_route() {
    check_every_route(1, 12, 300, true);
}

#[test]
fn copies_of_several_tiles_match_a_plain_loop_on_every_route() {
    check_every_route(2, 4, 20_000, true);
}

#[test]
fn copies_of_several_chunks_match_a_plain_loop_on_every_route() {
    check_every_route(3, 1, 600_000, true);
}

#[test]
fn runs_by_linear_index_match_a_plain_loop_on_every_route() {
    check_every_route(6, 8, 300, false);
    check_every_route(7, 1, 100_000, false);
}

/// Copies whole views and runs from each context to the other, with a stream of either or none.
fn check_between(rigs: [&Rig; 2], seed: u64) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    for _ in 0..120 {
        let (way, len) =
            (pick(&mut rng, &[Way::Blocking, Way::Stream]), pick(&mut rng, &[6, 300, 30_000]));
        let case = Case::random(&mut rng, way, len);
        let case = if rng.bool() { case } else { case.by_linear_index(&mut rng, len) };
        let [from, to] = if rng.bool() { rigs } else { [rigs[1], rigs[0]] };
        let [source, before] =
            case.sides.each_ref().map(|side| random_bytes(&mut rng, side.bytes()));
        let destination = buffer(to, Site::Device, &before)?;
        case.between_buffers(
            pick(&mut rng, &rigs),
            &buffer(from, Site::Device, &source)?,
            &destination,
        )?;
        rigs.iter().try_for_each(|rig| rig.stream.synchronize())?;
        assert!(contents(to, &destination)? == case.expected(&source, &before), "{case:?}");
    }
    Ok(())
}

#[test]
fn copies_between_two_contexts_match_a_plain_loop() {
    run(|t| check_between([t, &t.sibling()?], 8));
}

#[test]
fn copies_between_two_simulated_devices_match_a_plain_loop() {
    for peers in [false, true] {
        let mut options = Options::default();
        (options.devices, options.peers) = (2, peers);
        on_sim(options, |t, sim| {
            check_between([t, &Rig::new(&Context::with_driver(sim.driver(), 1)?)?], 9)?;
            assert_eq!(sim.calls("cuMemPoolSetAccess"), if peers { 2 } else { 0 });
            Ok(())
        });
    }
}

#[test]
fn a_run_within_one_buffer_is_read_before_it_is_written() {
    run(|t| {
        let mut rng = Rng::with_seed(10);
        for _ in 0..200 {
            let way = pick(&mut rng, &[Way::Blocking, Way::Stream, Way::Captured]);
            let case = Case::random(&mut rng, way, 200).by_linear_index(&mut rng, 200);
            let before = random_bytes(&mut rng, case.sides[0].bytes().max(case.sides[1].bytes()));
            let both = buffer(t, pick(&mut rng, &[Site::Device, Site::Pinned]), &before)?;
            case.between_buffers(t, &both, &both)?;
            assert!(contents(t, &both)? == case.expected(&before, &before), "{case:?}");
        }
        Ok(())
    });
}

#[test]
fn an_overlapping_copy_reads_its_source_first_and_is_refused_in_a_graph() {
    run(|t| {
        let (mut rng, mut counts) = (Rng::with_seed(4), [0; 2]);
        for _ in 0..400 {
            let way =
                pick(&mut rng, &[Way::Blocking, Way::Stream, Way::Batch, Way::Node, Way::Captured]);
            let len = pick(&mut rng, &[4, 40, 4000]);
            let mut case = Case::random(&mut rng, way, len);
            case.sides[rng.usize(..2)].skip += rng.usize(..len * 4);
            let before = random_bytes(&mut rng, case.sides[0].bytes().max(case.sides[1].bytes()));
            let both = buffer(t, pick(&mut rng, &[Site::Device, Site::Pinned]), &before)?;

            let mut is_read = vec![false; before.len()];
            let [read, written] = [0, 1].map(|side| {
                let size = case.sides[side].element.size();
                case.offsets()[side].clone().into_iter().flat_map(move |at| at..at + size)
            });
            read.for_each(|byte| is_read[byte] = true);
            let overlaps = { written }.any(|byte| is_read[byte]);
            counts[usize::from(overlaps)] += 1;

            let outcome = case.between_buffers(t, &both, &both);
            if overlaps && !matches!(way, Way::Blocking | Way::Stream) {
                refused(outcome, ErrorKind::InvalidArgument, &["overlap"]);
                assert!(contents(t, &both)? == before, "{case:?}");
            } else {
                outcome?;
                assert!(contents(t, &both)? == case.expected(&before, &before), "{case:?}");
            }
        }
        assert!(counts.iter().all(|&count| count > 50), "{counts:?}");
        Ok(())
    });
}

/// Each kernel by name, in shapes that leave tiles and groups unfilled.
pub(crate) fn check_kernels(t: &Rig) -> Outcome {
    use ElementType::*;
    let mut rng = Rng::with_seed(5);
    for (kernel, [from, to], shape, strides) in [
        ("move", [F32; 2], [3, 50, 8], [[1000, -16, 1], [400, 8, 1]]),
        ("move", [U8; 2], [3, 50, 7], [[1000, 16, 2], [400, 8, 1]]),
        ("transpose", [F32; 2], [2, 70, 130], [[9100, 1, 70], [9100, 130, 1]]),
        ("transpose", [U8; 2], [1, 3, 5000], [[0, 1, 3], [0, 5000, 1]]),
        ("transpose", [F16; 2], [1, 5000, 3], [[0, -1, 5000], [0, 3, 1]]),
        ("transpose_wide", [F64; 2], [2, 65, 63], [[5000, 1, 65], [5000, 63, 1]]),
        ("convert_groups", [F32, BF16], [1, 1, 9003], [[0, 0, 1]; 2]),
        ("convert_groups", [BF16, F8E4M3], [3, 100, 12], [[2000, 16, 1], [1200, 12, 1]]),
        ("convert_elements", [F64, I16], [3, 50, 7], [[1000, 16, 2], [400, 8, 1]]),
        ("convert_tiles", [F32, F16], [2, 70, 130], [[9100, 1, 70], [9100, 130, 1]]),
    ] {
        let sides = [(from, strides[0]), (to, strides[1])]
            .map(|(element, strides)| Side::new(element, 0, &shape, strides.into()));
        let case = Case {
            shape: shape.into(),
            sides,
            overflow: F8Overflow::Saturate,
            way: Way::Node,
            run: None,
        };
        let [source, destination] = case
            .sides
            .each_ref()
            .map(|side| View::<Dynamic, _>::zeroed(&t.context, U8, &[side.bytes()]));
        let (source, destination): (View<_, cuda_graph::handles::DeviceMemory>, _) =
            (source?, destination?);
        let source = case.sides[0].of(source.typed()?, &shape)?;
        let (graph, node) = t.graph_of(Transfer::new(
            convert(source),
            case.sides[1].of(destination.typed()?, &shape)?,
        )?)?;
        let printed = graph.params(&node)?.to_string();
        assert!(
            printed.starts_with(&format!("kernel cuda_graph_{kernel},")),
            "{printed}: {case:?}"
        );
        for sites in [[Site::Device; 2], [Site::Pinned, Site::Device], [Site::Device, Site::Pinned]]
        {
            case.check(t, &mut rng, sites)?;
        }
    }
    Ok(())
}
