//! Tells from a file's metadata whether its bytes have changed.

use std::{
    fs::{File, Metadata},
    io,
    path::Path,
    thread,
    time::{Duration, SystemTime},
};

/// Two writes that are closer than this can get the same time.
const TICK: Duration = Duration::from_millis(20);

/// The same, on a file system that keeps whole seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);

pub(super) struct Stamp(Metadata);

impl Stamp {
    /// If the file has just been written, this waits until any further write would get another time.
    pub(super) fn settled(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let touched = touched(&metadata)?;
        let since_epoch = touched.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let tick = if since_epoch.subsec_nanos() == 0 { COARSE_TICK } else { TICK };
        thread::sleep(tick.saturating_sub(touched.elapsed().unwrap_or_default()));
        Ok(Self(metadata))
    }

    pub(super) fn len(&self) -> u64 {
        self.0.len()
    }

    /// Whether `file`, which was opened at `path`, has the bytes that it had.
    pub(super) fn holds(&self, file: &File, path: &Path) -> io::Result<bool> {
        let holds = || {
            let (then, now) = (&self.0, &file.metadata()?);
            Ok((then.len(), then.modified()?) == (now.len(), now.modified()?)
                && (touched(then)? == touched(now)? || is_refiled(then, now, path)))
        };
        holds().and_then(|is_same| {
            if is_same {
                return Ok(true);
            }
            // A rename that is under way has set the time before it has moved the name.
            thread::sleep(TICK);
            holds()
        })
    }
}

/// The time of the last change to the bytes or to anything else. A writer can put back the time of
/// modification, as `cp -p` does, but not this.
#[cfg(unix)]
fn touched(metadata: &Metadata) -> io::Result<SystemTime> {
    use std::os::unix::fs::MetadataExt;
    let since_epoch = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    Ok(SystemTime::UNIX_EPOCH + since_epoch)
}

/// Whether its names, owners or permissions have changed, which touches a file and leaves its bytes.
#[cfg(unix)]
fn is_refiled(then: &Metadata, now: &Metadata, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let filing = |m: &Metadata| (m.dev(), m.ino(), m.nlink(), m.mode(), m.uid(), m.gid());
    filing(then) != filing(now) || !path.metadata().is_ok_and(|at| filing(&at) == filing(then))
}

#[cfg(not(unix))]
fn touched(metadata: &Metadata) -> io::Result<SystemTime> {
    metadata.modified()
}

#[cfg(not(unix))]
fn is_refiled(_: &Metadata, _: &Metadata, _: &Path) -> bool {
    false
}
