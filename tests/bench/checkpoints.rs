//! Loads a sharded model from the page cache and from the disk.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use cuda_graph::transfer::safetensors::TensorFile;
use cuda_suite::{Rig, TempFolder};

use crate::{
    Result,
    link::{Baseline, expect, random_bytes},
    timing::{Medians, compare, discard, timed},
};

const SHARDS: usize = 8;
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SHARD_BYTES: usize = 512 * MIB;
const PAGE: usize = 4096;

/// The bytes of the ten tensors of a layer: norms, biases and matrices.
const LAYER: [usize; 10] =
    [8 * KIB, 3 * MIB, 6 * KIB, 768 * KIB, 768 * KIB, 3 * MIB, 8 * KIB, 6 * MIB, 96 * KIB, 6 * MIB];

struct Model {
    folder: TempFolder,
    /// Each shard has a window of it.
    data: Vec<u8>,
}

/// The 250 tensors of a shard, each with its name and bytes. The last takes what is left, as embeddings would.
fn tensors(data: &[u8], shard: usize) -> Vec<(String, &[u8])> {
    let mut rest = &data[shard..][..SHARD_BYTES];
    let tensor = |index: usize| {
        let bytes;
        (bytes, rest) = rest.split_at(if index < 249 { LAYER[index % 10] } else { rest.len() });
        (format!("model.layers.{}.part_{}.weight", 25 * shard + index / 10, index % 10), bytes)
    };
    (0..250).map(tensor).collect()
}

impl Model {
    fn write() -> Result<Self> {
        let data = random_bytes(SHARD_BYTES + SHARDS);
        let shaped =
            |(name, bytes): (String, _)| (name, [<[u8]>::len(bytes) / KIB, KIB / 2], bytes);
        let all = [(); SHARDS].into_iter().enumerate();
        let all = Vec::from_iter(
            all.map(|(n, ())| Vec::from_iter(tensors(&data, n).into_iter().map(shaped))),
        );
        let shards = all.iter().map(|shard| {
            Vec::from_iter(
                shard.iter().map(|(name, shape, bytes)| (&name[..], "BF16", &shape[..], *bytes)),
            )
        });
        let model = Self { folder: TempFolder::with_shards(&Vec::from_iter(shards)), data };
        model.shards()?.iter().try_for_each(|path| File::open(path)?.sync_all())?;
        Ok(model)
    }

    fn shards(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            paths.extend(Some(entry?.path()).filter(|path| !path.ends_with(TempFolder::INDEX)));
        }
        Ok(paths)
    }

    /// Takes the files out of the page cache.
    fn evict(&self) -> Result<()> {
        for path in self.shards()? {
            let file = File::open(path)?;
            // SAFETY: the descriptor is open.
            let code =
                unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
            if code != 0 {
                return Err(io::Error::from_raw_os_error(code).into());
            }
        }
        Ok(())
    }

    fn load(&self, t: &Rig) -> Result<Duration> {
        discard(timed(|| TensorFile::open(&self.folder)?.load(&t.context))?)
    }

    fn check(&self, t: &Rig) -> Result<()> {
        let loaded = TensorFile::open(&self.folder)?.load(&t.context)?;
        for (name, bytes) in (0..SHARDS).flat_map(|shard| tensors(&self.data, shard)) {
            let tensor = loaded[&name].clone().typed::<cuda_graph::half::bf16>()?;
            expect(bytemuck::cast_slice::<_, u8>(&tensor.to_buffer()?.to_vec()?) == bytes)?;
        }
        expect(loaded.len() == 2000)
    }
}

/// A plain way to read files with several threads, each into a buffer of its own.
#[derive(Clone, Copy, Debug)]
struct Reader {
    threads: usize,
    /// Of one read.
    bytes: usize,
    /// With direct I/O the threads take reads in turn. Through the page cache each has a stripe, for the system to read ahead in.
    is_direct: bool,
}

const READERS: [Reader; 4] = [
    Reader { threads: 16, bytes: 2 * MIB, is_direct: true },
    Reader { threads: 32, bytes: 8 * MIB, is_direct: true },
    Reader { threads: 8, bytes: 2 * MIB, is_direct: true },
    Reader { threads: 16, bytes: 2 * MIB, is_direct: false },
];

impl Reader {
    fn time(self, model: &Model) -> Result<Duration> {
        let (paths, next) = (model.shards()?, AtomicUsize::new(0));
        let mut room = vec![1u8; self.threads * self.bytes + PAGE];
        let skipped = room.as_ptr().align_offset(PAGE);
        // One more covers the header.
        let per_file = SHARD_BYTES / self.bytes + 1;
        let reads = per_file * paths.len();
        let read = |number: usize, buffer: &mut [u8]| -> io::Result<usize> {
            let flags = if self.is_direct { libc::O_DIRECT } else { 0 };
            let open = |path| File::options().read(true).custom_flags(flags).open(path);
            let files = paths.iter().map(open).collect::<io::Result<Vec<_>>>()?;
            let mut stripe = reads * number / self.threads..reads * (number + 1) / self.threads;
            let take = || match self.is_direct {
                true => Some(next.fetch_add(1, Relaxed)).filter(|&index| index < reads),
                false => stripe.next(),
            };
            let read = |index: usize| {
                files[index / per_file].read_at(buffer, (index % per_file * self.bytes) as u64)
            };
            std::iter::from_fn(take).map(read).sum()
        };
        model.evict()?;
        let (time, bytes) = timed(|| {
            thread::scope(|scope| {
                let buffers = room[skipped..].chunks_exact_mut(self.bytes).enumerate();
                let threads =
                    Vec::from_iter(buffers.map(|(n, it)| scope.spawn(move || read(n, it))));
                let joined = threads.into_iter().map(|thread| thread.join());
                joined
                    .map(|it| it.unwrap_or(Err(io::Error::other("panicked"))))
                    .sum::<io::Result<usize>>()
            })
        })?;
        expect(bytes > SHARDS * SHARD_BYTES).map(|()| time)
    }
}

pub fn load_shards(t: &Rig) -> Result<Medians> {
    let (model, baseline) = (Model::write()?, Baseline::upload(t, SHARDS * SHARD_BYTES)?);
    // The pages that are cached are those that a first load leaves.
    model.evict()?;
    model.check(t)?;
    // The pool gives back some of what is dropped, which slows the next copy. So the baseline has a warm-up.
    compare(15, || model.load(t), || baseline.run(t).and_then(|_| baseline.run(t)))
}

pub fn load_cold(t: &Rig) -> Result<Medians> {
    let model = Model::write()?;
    let mut times = Vec::new();
    for reader in [READERS, READERS].concat() {
        times.push((reader.time(&model)?, reader));
    }
    let (_, fastest) = times.iter().min_by_key(|(time, _)| *time).ok_or("there is no reader")?;
    if std::env::var_os("BENCH_CASES").is_some() {
        times.iter().for_each(|(time, reader)| eprintln!("{time:.2?} for {reader:?}"));
    }
    let medians =
        compare(5, || model.evict().and_then(|()| model.load(t)), || fastest.time(&model))?;
    model.evict()?;
    model.check(t).map(|()| medians)
}

/// The time for each of 200,000 tensors of 1 KiB, against that for each of 20,000.
pub fn load_many(t: &Rig) -> Result<Medians> {
    let data = random_bytes(KIB);
    let model = |count: u32| {
        let names = Vec::from_iter((0..count).map(|n| format!("experts.{n}.scale")));
        let all = Vec::from_iter(names.iter().map(|name| (&name[..], "U8", &[KIB][..], &data[..])));
        (TempFolder::with_shards(&Vec::from_iter(all.chunks(all.len() / SHARDS))), count)
    };
    let load = |(folder, count): &(TempFolder, u32)| {
        let (time, loaded) = timed(|| TensorFile::open(folder)?.load(&t.context))?;
        let last = loaded[&format!("experts.{}.scale", count - 1)].clone();
        expect(last.typed::<u8>()?.to_buffer()?.to_vec()? == data)?;
        discard((time / *count, loaded))
    };
    let (many, few) = (model(200_000), model(20_000));
    compare(3, || load(&many), || load(&few))
}
