//! Holds work in flight, by the same means on either driver: a kernel that waits for the host.

use std::{
    ptr,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
    time::Duration,
};

use cuda_graph::{Grid, Owner, PinnedBuffer, Result, Stream, sys::CUstream};

use crate::{Kernels, Rig};

/// Whatever is queued behind this waits until it is opened or dropped.
pub struct Gate(PinnedBuffer<u32>);

impl Gate {
    pub(crate) fn close(kernels: &Kernels, stream: &Stream) -> Result<Self> {
        let flags = PinnedBuffer::zeroed(stream.context(), 2)?;
        // SAFETY: the kernel uses two words, which it holds, and on which nobody takes a guard.
        let hold = unsafe { kernels.hold.launch(Grid::new(1, 1), (flags.address(),)) };
        stream.submit(hold.keep(flags.owner()))?;
        Ok(Self(flags))
    }

    /// As another library would, so this one does not know of the work.
    pub(crate) fn close_raw(t: &Rig, raw: CUstream) -> Result<(Self, Owner)> {
        let flags = PinnedBuffer::zeroed(&t.context, 2)?;
        let (hold, mut address) = (t.kernels.hold.handle().as_raw(), flags.address());
        let mut args = [(&raw mut address).cast()];
        // SAFETY: the kernel takes the address of two words, whose owner the caller keeps for as long.
        t.raw(|driver| unsafe {
            driver.cuLaunchKernel(
                hold,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                raw,
                args.as_mut_ptr(),
                ptr::null_mut(),
            )
        })?;
        let owner = flags.owner();
        Ok((Self(flags), owner))
    }

    fn flags(&self) -> &[AtomicU32; 2] {
        // SAFETY: the buffer is two aligned words, and the host only ever uses them through this.
        unsafe { &*ptr::with_exposed_provenance(self.0.address() as usize) }
    }

    /// It opens by itself after 30 s, which shows that something has waited for the stream.
    #[track_caller]
    pub fn assert_holds(&self) {
        assert_eq!(self.flags()[1].load(SeqCst), 0, "something waited for the held stream");
    }

    /// Also asserts that the gate held until now.
    #[track_caller]
    pub fn open(self) {
        self.assert_holds();
    }

    /// Opens while `call` runs, and asserts that this waited for it.
    #[track_caller]
    pub fn open_during<T>(self, call: impl FnOnce() -> T) -> T {
        let is_open = || self.flags()[0].load(SeqCst) == 1;
        thread::scope(|scope| {
            scope.spawn(|| {
                // Time for a call that does not wait to return too early.
                thread::sleep(Duration::from_millis(20));
                self.flags()[0].store(1, SeqCst);
            });
            let value = call();
            assert!(is_open(), "the call did not wait for the held stream");
            value
        })
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.flags()[0].store(1, SeqCst);
    }
}
