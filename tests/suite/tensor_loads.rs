//! Loads that are large enough to go in parts, and files that are not in the page cache.

use std::fs;

use cuda_graph::{ErrorKind, transfer::safetensors::TensorFile};
use cuda_suite::{TempFolder, random_bytes, refused, run};
use fastrand::Rng;

const MIB: usize = 1 << 20;

/// A shard for each of `count` tensors, which are `data` without as many of its first bytes as their names say.
fn model(data: &[u8], count: usize) -> TempFolder {
    let parts =
        Vec::from_iter((0..count).map(|n| (format!("{n:02}"), [data.len() - n], &data[n..])));
    let shards = parts.iter().map(|(name, shape, bytes)| [(&name[..], "U8", &shape[..], *bytes)]);
    TempFolder::with_shards(&Vec::from_iter(shards))
}

#[test]
fn a_load_in_parts_reports_in_order_and_stops_at_the_first_failure() {
    run(|t| {
        let data = random_bytes(&mut Rng::with_seed(1), 12 * MIB);
        let folder = model(&data, 16);
        let (file, mut reports) = (TensorFile::open(&folder)?, Vec::new());
        for (name, tensor) in file.load_with_progress(&t.context, |it| reports.push(it))? {
            assert!(tensor.typed::<u8>()?.to_buffer()?.to_vec()? == data[name.parse()?..]);
        }
        assert!(reports.is_sorted_by(|a, b| a.bytes_done < b.bytes_done) && reports.len() > 2);
        let last = reports[reports.len() - 1];
        assert_eq!((last.bytes_done, last.tensors_done), (last.bytes_total, 16));

        fs::File::options().write(true).open(&file.paths()[1])?.set_len(100)?;
        let failed = file.load_with_progress(&t.context, |it| assert!(it.tensors_done < 16));
        refused(failed, ErrorKind::File, &["cannot load", "00001-of", "changed"]);
        cuda_suite::eventually("the memory is released", || t.device_bytes() == 0);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn files_that_are_not_cached_give_the_same_bytes_each_time() {
    use std::os::fd::AsRawFd;

    use cuda_graph::transfer::{convert, copy};

    run(|t| {
        // It has enough chunks for stripes of several.
        let data = random_bytes(&mut Rng::with_seed(1), 25 * MIB + 77);
        let folder = model(&data, 3);
        let file = TensorFile::open(&folder)?;
        let shards = file.paths().iter().map(fs::File::open).collect::<Result<Vec<_>, _>>()?;
        let evict = || {
            for shard in &shards {
                shard.sync_all().unwrap();
                // SAFETY: the descriptor is open.
                unsafe { libc::posix_fadvise(shard.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
            }
        };
        // They have no names any more.
        drop(folder);
        evict();
        for _ in 0..2 {
            for (name, tensor) in file.load(&t.context)? {
                assert!(tensor.typed::<u8>()?.to_buffer()?.to_vec()? == data[name.parse()?..]);
            }
        }
        evict();
        let mut wide = vec![0u16; data.len() - 2];
        copy(convert(file.tensor("02")?.bytes()), &mut wide, None)?;
        assert!(wide.into_iter().eq(data[2..].iter().map(|&byte| u16::from(byte))));
        Ok(())
    });
}
