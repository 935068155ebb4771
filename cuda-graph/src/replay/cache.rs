//! Replays by key, of which those used longest ago make room.

use std::{
    collections::{BTreeMap, HashMap, hash_map},
    fmt,
    hash::Hash,
};

use cuda_handles::{OwnerId, Result};
use rustc_hash::FxHashMap;

use super::Replay;

/// How much a [`ReplayCache`] keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheBudget {
    /// How many replays.
    pub replays: usize,
    /// The memory that their buffers, slots and other owners keep alive. Each allocation counts once and
    /// in full, however many replays share it, and even if the program holds it too. Each
    /// [`from_raw`](crate::DeviceBuffer::from_raw) counts by itself, so borrow shared memory once and clone that.
    /// What is only [kept](crate::Foreign::keep) counts as its [`Owner`](crate::Owner) says: by default as nothing.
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
        entry.sizes.extend(entry.replay.running.sizes().filter(|&(_, bytes)| bytes > 0));
        for (&id, &bytes) in &entry.sizes {
            let (holders, _) = self.holders.entry(id).or_insert_with(|| {
                self.bytes += bytes as u128;
                (0, bytes)
            });
            *holders += 1;
        }
    }

    fn remove<P>(&mut self, entry: &mut Entry<P>) {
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

/// [`Replay`]s by a key of the program's, such as a batch's shape. Each comes with a value of type `P`,
/// which is the place for its [`Parameter`](crate::Parameter)s, inputs and outputs.
///
/// Whenever one is built, those used longest ago are dropped until the rest fit the [`CacheBudget`]. The
/// new one always stays. Launches in flight and their outputs are not affected.
///
/// The executable of a dropped replay with many branches or with loops serves the next one of its shape. Those
/// that nobody wants count against the [context's budget](crate::Context::set_memory_budget).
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
pub struct ReplayCache<K, P = ()> {
    entries: HashMap<K, Entry<P>>,
    /// Their keys, by [`Entry::used_at`].
    recency: BTreeMap<u64, K>,
    budget: CacheBudget,
    tally: Tally,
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
        let entry = if self.entries.contains_key(key) {
            self.stats.hits += 1;
            let entry = self.entries.get_mut(key).expect("it has just been found");
            let known = self.recency.remove(&entry.used_at);
            self.recency.extend(known.map(|key| (now, key)));
            entry
        } else {
            self.stats.misses += 1;
            let (replay, parameters) = build()?;
            let mut new = Entry { replay, parameters, used_at: now, sizes: FxHashMap::default() };
            self.make_room(&mut new);
            self.recency.insert(now, key.clone());
            self.entries.entry(key.clone()).insert_entry(new).into_mut()
        };
        entry.used_at = now;
        Ok((&mut entry.replay, &entry.parameters))
    }

    fn make_room(&mut self, new: &mut Entry<P>) {
        // Those that were given out since can hold other owners now, which can have the ids of old ones.
        let Self { entries, recency, tally, budget, .. } = self;
        let stale = recency.range(tally.taken_at..);
        for recount in [Tally::remove, Tally::add] {
            for (_, key) in stale.clone() {
                entries.get_mut(key).into_iter().for_each(|entry| recount(tally, entry));
            }
        }
        tally.taken_at = new.used_at;
        tally.add(new);

        let CacheBudget { replays, bytes } = *budget;
        while (self.entries.len() >= replays || self.tally.bytes > bytes as u128)
            && let Some((_, oldest)) = self.recency.pop_first()
        {
            // A key whose hash has changed cannot be found.
            self.stats.evictions += u64::from(self.remove(&oldest).is_some());
        }
    }

    /// Takes the replay for `key` out, with its parameters.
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
