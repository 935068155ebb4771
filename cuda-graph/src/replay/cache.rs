//! Replays by key, of which those used longest ago make room.

use std::{
    collections::{BTreeMap, HashMap, hash_map},
    fmt,
    hash::Hash,
    mem,
    sync::Arc,
};

use cuda_handles::{OwnerId, Result, recoverably};
use rustc_hash::FxHashMap;

use super::{Replay, arena::Arena, running::Running};
use crate::device::context::Context;

/// A move to the shared arena that fails is slow, so this many hits of its replay try no other.
const MOVE_PAUSE: u8 = 255;

/// How much a [`ReplayCache`] keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheBudget {
    /// How many replays it may keep.
    pub replays: usize,
    /// How many bytes the replays may keep alive, in buffers, slots, other owners and executables.
    ///
    /// - Each allocation counts once and in full, however many replays share it, and even if your
    ///   program holds it too. So shared weights count.
    /// - Each [`from_raw`](crate::DeviceBuffer::from_raw) counts by itself, so borrow shared memory
    ///   once and clone that buffer.
    /// - An object that is only [kept](crate::Foreign::keep) counts as nothing, unless it is an
    ///   [`Owner::with_bytes`](crate::Owner::with_bytes).
    /// - What a block that is not imported allocates during a launch counts as nothing.
    /// - Each executable counts as 256 KiB, and 8 KiB for each node.
    pub bytes: usize,
}

/// What has happened in a [`ReplayCache`] since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Look-ups that found their replay.
    pub hits: u64,
    /// Look-ups that built it, or tried to.
    pub misses: u64,
    /// Replays that made room.
    pub evictions: u64,
    /// [Rebinds](Replay::rebind) of its replays that patched nodes.
    pub patches: u64,
    /// Whole updates of its replays.
    pub updates: u64,
    /// New instantiations of replays that it had already.
    pub rebuilds: u64,
}

impl CacheStats {
    fn add_changes(&mut self, replay: &Replay) {
        let counts = replay.running.counts;
        self.patches += counts.patches;
        self.updates += counts.updates;
        self.rebuilds += counts.rebuilds;
    }
}

struct Entry<P> {
    replay: Replay,
    parameters: P,
    /// The number of the look-up that last gave it out.
    used_at: u64,
    /// What it has in the tally.
    sizes: FxHashMap<OwnerId, usize>,
    executable_bytes: usize,
    /// How many more hits leave it in an arena of its own.
    move_pause: u8,
}

/// The owners of all entries, with how many have each.
#[derive(Default)]
struct Tally {
    holders: FxHashMap<OwnerId, (usize, usize)>,
    /// Sizes are the program's word, so their sum needs the room.
    bytes: u128,
    /// The number of the look-up at which it was last brought up to date.
    taken_at: u64,
}

impl Tally {
    fn add<P>(&mut self, entry: &mut Entry<P>) {
        let sizes = entry.replay.all_running().flat_map(Running::sizes);
        entry.sizes.extend(sizes.filter(|&(_, bytes)| bytes > 0));
        entry.executable_bytes = entry.replay.all_running().map(Running::executable_bytes).sum();
        self.bytes += entry.executable_bytes as u128;
        for (&id, &bytes) in &entry.sizes {
            let (holders, _) = self.holders.entry(id).or_insert_with(|| {
                self.bytes += bytes as u128;
                (0, bytes)
            });
            *holders += 1;
        }
    }

    fn remove<P>(&mut self, entry: &mut Entry<P>) {
        self.bytes -= mem::take(&mut entry.executable_bytes) as u128;
        for (id, _) in entry.sizes.drain() {
            if let hash_map::Entry::Occupied(mut holders) = self.holders.entry(id) {
                holders.get_mut().0 -= 1;
                if holders.get().0 == 0 {
                    self.bytes -= holders.remove().1 as u128;
                }
            }
        }
    }
}

/// Keeps a [`Replay`] for each key of your choice, such as the shape of a batch. Each comes with a
/// value of type `P`, which is the place for its [`Parameter`](crate::Parameter)s, inputs and
/// outputs.
///
/// Whenever a replay is built, those used longest ago are dropped until the rest fit the
/// [`CacheBudget`]. The new one always stays. Launches in flight and their outputs are not
/// affected.
///
/// ```
/// # use cuda_graph::*;
/// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
/// # let stream = Stream::new(&context)?;
/// let mut cache = ReplayCache::new(CacheBudget { replays: 2, bytes: 1 << 30 });
/// for len in [4, 8, 4, 16, 8] {
///     let (replay, &output) = cache.get_or_build(&len, || {
///         let mut plan = Replay::builder(&context);
///         let (x, output) = (DeviceBuffer::from_slice(&context, &vec![7u32; len])?, plan.output("x", len));
///         plan.add(move |v| Transfer::new(&x, v.output(output)?), &[]);
///         Ok((plan.build()?, output))
///     })?;
///     assert_eq!(*replay.launch_with_outputs(&stream)?.wait()?.read(output)?, vec![7; len]);
/// }
/// assert_eq!((cache.stats().hits, cache.stats().evictions), (1, 2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Scratch buffers
///
/// The replays have their [scratch buffers](crate::flow::Scratch) in one arena, which fits the
/// largest. So the launches of those that have any take turns, even on different streams. If they
/// should overlap, use a cache for each stream, or an [instance](Replay::instance).
///
/// When the arena grows or shrinks, the steps that use it are described again, in every replay of
/// the cache. The temporaries of an imported block move without a new recording.
///
/// A replay that outgrows the arena by a rebind has an arena of its own until it is next asked for.
/// If there is no memory to move it back then, that is tried again at each 256th hit of the replay.
///
/// # Evicted executables
///
/// The driver cannot destroy an executable with many branches or with loops without waiting for the
/// device. So such an executable is kept for the next replay of its shape, and is destroyed when
/// the context is idle or pauses. Those that are kept count against the [context's
/// budget](crate::Context::set_memory_budget), so memory stays level even in a program that is
/// never idle.
///
/// The driver leaks 208 bytes for each shape that has a block which is not imported.
pub struct ReplayCache<K, P = ()> {
    entries: HashMap<K, Entry<P>>,
    /// Their keys, by [`Entry::used_at`].
    recency: BTreeMap<u64, K>,
    budget: CacheBudget,
    tally: Tally,
    /// One for each context whose replays have scratch buffers.
    arenas: Vec<Arc<Arena>>,
    /// Without the changes of the replays that are still here.
    stats: CacheStats,
}

impl<K: Hash + Eq + Clone, P> ReplayCache<K, P> {
    /// An empty cache.
    pub fn new(budget: CacheBudget) -> Self {
        Self {
            entries: HashMap::new(),
            recency: BTreeMap::new(),
            budget,
            tally: Tally::default(),
            arenas: Vec::new(),
            stats: CacheStats::default(),
        }
    }

    /// The replay for `key` and its parameters, which `build` makes if the cache has none.
    ///
    /// # Errors
    /// Those of `build`. The cache then has what it had.
    pub fn get_or_build(
        &mut self,
        key: &K,
        build: impl FnOnce() -> Result<(Replay, P)>,
    ) -> Result<(&mut Replay, &P)> {
        let now = self.stats.hits + self.stats.misses + 1;
        let entry = if let Some(Entry { replay, move_pause, .. }) = self.entries.get(key) {
            self.stats.hits += 1;
            // A rebind has made it outgrow the arena.
            let moves = replay.scratch.is_private() && *move_pause == 0;
            if moves && self.share_arena(&replay.context().clone(), None) {
                self.tally.taken_at = 0;
            }
            let entry = self.entries.get_mut(key).expect("it has just been found");
            entry.move_pause = match entry.replay.scratch.is_private() {
                true => entry.move_pause.checked_sub(1).unwrap_or(MOVE_PAUSE),
                false => 0,
            };
            let known = self.recency.remove(&entry.used_at);
            self.recency.extend(known.map(|key| (now, key)));
            entry
        } else {
            self.stats.misses += 1;
            let (replay, parameters) = build()?;
            let mut new = Entry {
                replay,
                parameters,
                used_at: now,
                sizes: FxHashMap::default(),
                executable_bytes: 0,
                move_pause: 0,
            };
            self.make_room(&mut new);
            self.recency.insert(now, key.clone());
            self.entries.entry(key.clone()).insert_entry(new).into_mut()
        };
        entry.used_at = now;
        Ok((&mut entry.replay, &entry.parameters))
    }

    /// Gives the replays of `context` one arena that fits the largest, and returns whether any but
    /// `new` has moved. One that cannot move keeps the arena that it has.
    fn share_arena(&mut self, context: &Context, new: Option<&mut Replay>) -> bool {
        let need = |replay: &Replay| {
            if replay.context() == context { replay.scratch.placement.bytes as usize } else { 0 }
        };
        let known = self.arenas.iter().position(|arena| arena.memory.context() == context);
        let least = new.as_deref().map_or(1, need);
        if known.is_none() && least == 0 {
            return false;
        }
        let old = known.map(|index| self.arenas.swap_remove(index));
        let most = self.entries.values().map(|entry| need(&entry.replay)).fold(least, usize::max);
        let arena = match old.as_ref().map_or(0, |old| old.memory.len()) {
            _ if most == 0 => None,
            room if (most..=2 * most).contains(&room) => old,
            // Shapes tend to grow, and each new arena moves all the replays.
            room if room < most => {
                recoverably(|| Arena::new(context, most.max(room + room / 4), true)).ok().or(old)
            }
            _ => recoverably(|| Arena::new(context, most, true)).ok().or(old),
        };
        let Some(arena) = arena else { return false };
        let move_in = |replay: &mut Replay| {
            let moves = (1..=arena.memory.len()).contains(&need(replay))
                && replay.scratch.arena.as_ref().is_some_and(|own| !Arc::ptr_eq(own, &arena));
            if moves {
                let _ = recoverably(|| replay.move_to(&arena));
            }
            moves
        };
        new.into_iter().for_each(|new| _ = move_in(new));
        let mut moved = false;
        self.entries.values_mut().for_each(|entry| moved |= move_in(&mut entry.replay));
        self.arenas.push(arena);
        moved
    }

    /// Brings the tally up to date, for the entries that were given out since look-up `since`.
    fn recount(&mut self, since: u64, new: &mut Entry<P>) {
        // They can hold other owners now, which can have the ids of old ones.
        let Self { entries, recency, tally, .. } = self;
        for recount in [Tally::remove, Tally::add] {
            for (_, key) in recency.range(since..) {
                entries.get_mut(key).into_iter().for_each(|entry| recount(tally, entry));
            }
            recount(tally, new);
        }
        tally.taken_at = new.used_at;
    }

    fn make_room(&mut self, new: &mut Entry<P>) {
        let has_moved = self.share_arena(&new.replay.context().clone(), Some(&mut new.replay));
        self.recount(if has_moved { 0 } else { self.tally.taken_at }, new);

        let CacheBudget { replays, bytes } = self.budget;
        while (self.entries.len() >= replays || self.tally.bytes > bytes as u128)
            && let Some((_, oldest)) = self.recency.pop_first()
        {
            // A key whose hash has changed cannot be found.
            let Some((evicted, _)) = self.remove(&oldest) else { continue };
            self.stats.evictions += 1;
            if evicted.scratch.placement.bytes > 0 {
                let has_moved = self.share_arena(evicted.context(), Some(&mut new.replay));
                self.recount(if has_moved { 0 } else { new.used_at }, new);
            }
        }
    }

    /// Takes the replay for `key` out, with its parameters. It goes on taking turns in the arena.
    pub fn remove(&mut self, key: &K) -> Option<(Replay, P)> {
        let mut entry = self.entries.remove(key)?;
        self.recency.remove(&entry.used_at);
        self.tally.remove(&mut entry);
        self.stats.add_changes(&entry.replay);
        Some((entry.replay, entry.parameters))
    }
}

impl<K, P> ReplayCache<K, P> {
    /// Drops every replay, and keeps the [counts](Self::stats).
    pub fn clear(&mut self) {
        (self.stats, self.tally) = (self.stats(), Tally::default());
        self.recency.clear();
        self.arenas.clear();
        self.entries.clear();
    }

    /// How much of its budget the cache has used. The bytes are as they were at the last build.
    pub fn used(&self) -> CacheBudget {
        let bytes = self.tally.bytes.try_into().unwrap_or(usize::MAX);
        CacheBudget { replays: self.entries.len(), bytes }
    }

    /// The counts, in which replays that are gone are included.
    pub fn stats(&self) -> CacheStats {
        let mut stats = self.stats;
        self.entries.values().for_each(|entry| stats.add_changes(&entry.replay));
        stats
    }
}

impl<K, P> fmt::Debug for ReplayCache<K, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ReplayCache({} replays)", self.entries.len())
    }
}
