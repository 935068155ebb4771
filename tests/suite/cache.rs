//! The cache of replays.

use cuda_graph::*;
use cuda_suite::{Probe, Rig, eventually, folded, refused, run};

fn room_for(replays: usize) -> CacheBudget {
    CacheBudget { replays, bytes: usize::MAX }
}

/// What this many replays from [`shape`] use, if their buffers have `bytes`. Each executable has two nodes.
fn shapes(replays: usize, bytes: usize) -> CacheBudget {
    CacheBudget { replays, bytes: bytes + replays * executable(2) }
}

fn executable(nodes: usize) -> usize {
    (256 + 8 * nodes) << 10
}

/// Folds `key` into `state`, and holds `workspace` through a captured block.
fn shape(
    t: &Rig,
    state: &DeviceBuffer<u32>,
    key: u32,
    workspace: DeviceBuffer<u32>,
) -> Result<(Replay, ())> {
    let (mut plan, fold, kernels) =
        (Replay::builder(&t.context), t.kernels.fold(state, key), t.kernels.clone());
    plan.add(move |_| Ok(fold.clone()), &[]);
    plan.capture("beside", move |c, _| Ok(kernels.foreign_fold(c, &workspace, 1).map(drop)?), &[]);
    Ok((plan.build()?, ()))
}

#[test]
fn the_replay_that_was_used_longest_ago_makes_room_even_in_flight() {
    run(|t| {
        let (state, mut cache, mut built) = (t.word(0)?, ReplayCache::new(room_for(2)), Vec::new());
        let (keys, gate) = ([1, 2, 1, 3, 1, 2, 3], t.gate()?);
        for key in keys {
            let build = || shape(t, &state, key, t.word(0)?).inspect(|_| built.push(key));
            cache.get_or_build(&key, build)?.0.launch(&t.stream)?;
        }
        assert_eq!(built, [1, 2, 3, 2, 3]);
        assert_eq!(t.device_bytes(), 4 + 5 * 4);
        gate.open();
        assert_eq!(state.to_vec()?, [folded(0, keys)]);
        t.await_device_bytes(4 + 2 * 4);
        let CacheStats { hits, misses, evictions, .. } = cache.stats();
        assert_eq!((hits, misses, evictions), (2, 5, 3));

        let failed =
            cache.get_or_build(&9, || Err(Error::new(ErrorKind::NotFound, "no such model")));
        refused(failed, ErrorKind::NotFound, &["no such model"]);
        assert_eq!(cache.used(), shapes(2, 12));
        assert!(cache.remove(&1).is_none() && cache.remove(&2).is_some());
        assert_eq!(cache.used(), shapes(1, 8));
        cache.clear();
        assert_eq!((cache.used(), cache.stats().hits), (CacheBudget { replays: 0, bytes: 0 }, 2));
        t.await_device_bytes(4);
        Ok(())
    });
}

#[test]
fn shared_memory_counts_once_and_the_newest_replay_stays_whatever_its_size() {
    run(|t| {
        let words = |len| DeviceBuffer::<u32>::zeroed(&t.context, len);
        // An executable counts as 280 KiB, and the rest is in units of 16 KiB.
        let (weights, mut cache) = (
            words(250 << 12)?,
            ReplayCache::new(CacheBudget { replays: 9, ..shapes(3, 325 << 14) }),
        );
        let expected =
            [(25, 1, 275), (25, 2, 300), (25, 3, 325), (50, 2, 325), (500, 1, 750), (1, 1, 251)];
        for (key, (len, replays, units)) in (0..).zip(expected) {
            cache.get_or_build(&key, || shape(t, &weights, key, words(len << 12)?))?;
            assert_eq!(cache.used(), shapes(replays, units << 14));
        }
        let mut none = ReplayCache::new(room_for(0));
        for key in 0..2 {
            none.get_or_build(&key, || shape(t, &weights, key, words(1)?))?.0.launch(&t.stream)?;
            assert_eq!(none.used().replays, 1);
        }
        Ok(())
    });
}

#[test]
fn changes_are_counted_past_an_eviction_and_what_they_bind_counts_at_the_next_build() {
    run(|t| {
        let (target, (probe, owner)) = (t.word(0)?, Probe::new());
        let build = || {
            let (mut plan, target) = (Replay::builder(&t.context), target.clone());
            let source = plan.parameter("source", AnyBuffer::from(t.word(1)?));
            plan.add(move |v| Transfer::new(v.get(source)?, &target), &[]);
            plan = plan.budget(Budget { owners: 1, bytes: usize::MAX });
            Ok((plan.build()?, (source, None)))
        };
        let mut cache =
            ReplayCache::new(CacheBudget { replays: 9, bytes: 2 * executable(1) + 100 });
        cache.get_or_build(&"a", || {
            build().map(|(replay, (source, _))| (replay, (source, Some(owner))))
        })?;
        let large = PinnedBuffer::<u32>::zeroed(&t.context, 100)?.slice(..1)?;
        for value in [t.word(2)?.into(), t.word(3)?.into(), AnyBuffer::from(large)] {
            let (replay, &(source, _)) = cache.get_or_build(&"a", build)?;
            replay.rebind().swap(source, &value).apply()?;
            replay.rebind().swap(source, &value).apply()?;
        }
        let counts =
            |stats: CacheStats| (stats.patches, stats.updates, stats.rebuilds, stats.evictions);
        assert_eq!(counts(cache.stats()), (1, 1, 1, 0));
        cache.get_or_build(&"b", build)?;
        assert_eq!(counts(cache.stats()), (1, 1, 1, 1));
        assert!(probe.is_released());
        Ok(())
    });
}

#[test]
fn a_block_that_is_recorded_again_counts_only_what_it_uses_now() {
    run(|t| {
        let build = || {
            let (mut plan, kernels) = (Replay::builder(&t.context), t.kernels.clone());
            let x = plan.parameter("x", DeviceBuffer::<u32>::zeroed(&t.context, 100)?);
            plan.capture(
                "step",
                move |c, v| Ok(kernels.foreign_fold(c, v.get(x)?, 1).map(drop)?),
                &[],
            );
            Ok((plan.build()?, x))
        };
        let mut cache = ReplayCache::new(room_for(2));
        let (replay, &x) = cache.get_or_build(&1, build)?;
        // SAFETY: the kernel touches the first element.
        unsafe { replay.rebind().set(x, t.word(0)?) }.apply()?;
        cache.get_or_build(&2, build)?;
        assert_eq!((cache.used().bytes, t.device_bytes()), (404 + 2 * executable(1), 404));
        Ok(())
    });
}

#[test]
fn ten_thousand_shapes_leave_the_memory_in_use_level() {
    const KEPT: usize = 8;
    run(|t| {
        let (state, mut cache) = (t.word(0)?, ReplayCache::new(room_for(KEPT)));
        for key in 0..10_000 {
            let build =
                || shape(t, &state, key, DeviceBuffer::zeroed(&t.context, 1 + key as usize % 100)?);
            cache.get_or_build(&key, build)?.0.launch(&t.stream)?;
            if key % 1000 == 999 {
                let cached = 4 + (93..=100).sum::<usize>() * 4;
                assert_eq!(cache.used(), shapes(KEPT, cached));
                eventually("only the cached replays hold memory", || t.device_bytes() == cached);
            }
        }
        assert_eq!(state.to_vec()?, [folded(0, 0..10_000)]);
        Ok(())
    });
}
