//! One rank of a captured all-reduce: `nccl_ranks alone`, or `nccl_ranks first`, which starts the second.
//!
//! A communicator's drop waits for every graph that has captured it, so each scenario ends only if the
//! library has destroyed those first.
#![allow(unsafe_code)]

use std::{
    env,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use cuda_graph::{Custody::Borrowed, *};
use cuda_suite::Probe;
use cudarc::{
    driver::{CudaContext, CudaSlice, CudaStream, DevicePtr as _},
    nccl::{Comm, Id, ReduceOp},
};

const LEN: usize = 1024;

struct Rank {
    number: usize,
    /// To the other rank, if there is one.
    peer: Option<Arc<UnixStream>>,
    context: Context,
    stream: Arc<CudaStream>,
}

struct Communicator {
    comm: Comm,
    peer: Option<Arc<UnixStream>>,
    _watched: Owner,
}

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Communicator {}

impl Drop for Communicator {
    /// cudarc aborts the communicator, which must wait until the other rank has all that it was sent.
    fn drop(&mut self) {
        if let Some(mut peer) = self.peer.as_deref() {
            peer.write_all(&[0]).and_then(|()| peer.read_exact(&mut [0])).unwrap();
        }
    }
}

type Shared<T> = Arc<Mutex<T>>;

/// What a captured all-reduce uses.
#[derive(Clone)]
struct Reduction {
    communicator: Shared<Communicator>,
    /// The addends and the sums.
    tensors: Shared<[CudaSlice<u32>; 2]>,
    out: PinnedBuffer<u32>,
}

impl Reduction {
    fn record(&self, capture: &Capture) -> CallbackResult<Vec<Node>> {
        let [addends, sums] = &mut *self.tensors.lock().unwrap();
        let (context, address) = (self.out.context(), sums.device_ptr(sums.stream()).0);
        // SAFETY: the work uses only what is kept, and all of it runs on one stream.
        unsafe {
            let borrowed =
                DeviceBuffer::from_raw(context, address, LEN, Borrowed(self.tensors.clone()))?;
            let nodes = capture.foreign(|work| {
                work.keep(self.communicator.clone()).keep(self.tensors.clone()).label("all-reduce");
                let comm = &self.communicator.lock().unwrap().comm;
                Ok(comm.all_reduce(addends, sums, &ReduceOp::Sum).map(drop).map_err(describe)?)
            })?;
            capture.submit(Transfer::new(&borrowed, &self.out)?)?;
            Ok(nodes)
        }
    }
}

fn describe(error: impl std::fmt::Debug) -> String {
    format!("{error:?}")
}

impl Rank {
    fn count(&self) -> usize {
        1 + usize::from(self.peer.is_some())
    }

    fn share_id(&self) -> CallbackResult<Id> {
        let mut id =
            if self.number == 0 { *Id::new().map_err(describe)?.internal() } else { [0; 128] };
        match self.peer.as_deref() {
            Some(mut peer) if self.number == 0 => peer.write_all(bytemuck::cast_slice(&id))?,
            Some(mut peer) => peer.read_exact(bytemuck::cast_slice_mut(&mut id))?,
            None => {}
        }
        Ok(Id::uninit(id))
    }

    /// A new communicator, and the probe that sees it dropped.
    fn prepare(&self) -> CallbackResult<(Reduction, Stream, Probe)> {
        let comm =
            Comm::from_rank(self.stream.clone(), self.number, self.count(), self.share_id()?);
        let (probe, _watched) = Probe::new();
        let communicator =
            Communicator { comm: comm.map_err(describe)?, peer: self.peer.clone(), _watched };
        let addends = Vec::from_iter((0..LEN as u32).map(|index| index * (1 + self.number as u32)));
        let tensors = [self.stream.clone_htod(&addends)?, self.stream.alloc_zeros(LEN)?];
        let reduction = Reduction {
            communicator: Arc::new(Mutex::new(communicator)),
            tensors: Arc::new(Mutex::new(tensors)),
            out: PinnedBuffer::zeroed(&self.context, LEN)?,
        };
        let raw = self.stream.cu_stream().cast();
        // SAFETY: the clone keeps the stream alive.
        Ok((
            reduction,
            unsafe { Stream::from_raw(&self.context, raw, Borrowed(self.stream.clone())) }?,
            probe,
        ))
    }

    fn check(&self, out: &PinnedBuffer<u32>) -> Result<()> {
        let factor = (1..=self.count() as u32).sum::<u32>();
        assert!(out.read()?.iter().zip(0..).all(|(&sum, index)| sum == factor * index));
        Ok(())
    }

    /// Drops four things, with launches in flight, in the order with this number.
    fn drop_in_order(&self, mut order: usize) -> CallbackResult {
        let (reduction, stream, probe) = self.prepare()?;
        let options = CaptureOptions::new().on(&stream);
        let graph =
            Graph::capture_with(&self.context, options, |capture| reduction.record(capture))?;
        let exec = graph.0.instantiate()?;
        (0..3).try_for_each(|_| exec.launch(&stream))?;

        let Reduction { communicator, tensors, out } = reduction;
        let mut doomed: Vec<Box<dyn Send>> = vec![
            Box::new(communicator),
            Box::new(graph),
            Box::new(exec),
            Box::new((tensors, stream)),
        ];
        while let left @ 1.. = doomed.len() {
            drop(doomed.remove(order % left));
            order /= left;
            flush()?;
        }
        self.check(&out)?;
        probe.await_release();
        Ok(())
    }

    fn remove_its_nodes(&self) -> CallbackResult {
        let (reduction, stream, probe) = self.prepare()?;
        let options = CaptureOptions::new().on(&stream);
        let (mut graph, nodes) =
            Graph::capture_with(&self.context, options, move |c| reduction.record(c))?;
        nodes.into_iter().try_for_each(|node| graph.remove(&node))?;
        probe.assert_held();
        drop(graph);
        probe.assert_cleaned_up();
        Ok(())
    }

    fn fail_the_capture(&self) -> CallbackResult {
        let (reduction, stream, probe) = self.prepare()?;
        let record = move |capture: &Capture| {
            reduction.record(capture).and(Err::<(), _>("on purpose".into()))
        };
        assert!(
            Graph::capture_with(&self.context, CaptureOptions::new().on(&stream), record).is_err()
        );
        probe.assert_cleaned_up();
        Ok(())
    }

    /// The all-reduce of a block's temporary.
    fn reduce_temporaries(&self) -> CallbackResult {
        let (Reduction { communicator, tensors, out }, stream, probe) = self.prepare()?;
        let (mut plan, theirs, result) =
            (Replay::builder(&self.context), self.stream.clone(), out.clone());
        let record = move |capture: &Capture, _: &Values| {
            // SAFETY: the work uses only what is kept and its own temporary, and all of it runs on one stream.
            unsafe {
                capture.foreign(|work| {
                    let mut sums = theirs.clone_dtod(&tensors.lock().unwrap()[0])?;
                    let comm = &communicator.lock().unwrap().comm;
                    comm.all_reduce_in_place(&mut sums, &ReduceOp::Sum).map_err(describe)?;
                    work.keep(communicator.clone())
                        .keep(tensors.clone())
                        .returns(sums.leak(), &result);
                    Ok(())
                })
            }?;
            Ok(())
        };
        plan.capture_with("reduce", CaptureOptions::new().on(&stream), record, &[]);
        let mut replay = plan.build()?;
        // Between two ranks, NCCL has a host callback that could know the addresses.
        assert_eq!(replay.blocks()[0].not_imported.is_none(), self.peer.is_none());
        (0..3).try_for_each(|_| replay.launch(&stream))?;
        drop(replay);
        self.check(&out)?;
        probe.await_release();
        Ok(())
    }

    /// Its block is imported and recorded again, and it is never dropped.
    fn leave_a_replay(&self) -> CallbackResult {
        let (reduction, stream, _) = self.prepare()?;
        let mut plan = Replay::builder(&self.context);
        let out = plan.parameter("out", reduction.out.clone());
        let record = move |capture: &Capture, v: &Values| {
            Reduction { out: v.get(out)?.clone(), ..reduction.clone() }.record(capture).map(drop)
        };
        plan.capture_with("reduce", CaptureOptions::new().on(&stream), record, &[]);
        let replay = Box::leak(Box::new(plan.build()?));
        for _ in 0..3 {
            let fresh = PinnedBuffer::zeroed(&self.context, LEN)?;
            replay.rebind().swap(out, &fresh).apply()?;
            assert_eq!(replay.blocks()[0].not_imported, None);
            replay.launch(&stream)?;
            self.check(&fresh)?;
        }
        if let Some(mut peer) = self.peer.as_deref() {
            peer.write_all(&[0]).and_then(|()| peer.read_exact(&mut [0]))?;
        }
        Ok(())
    }
}

fn main() -> CallbackResult {
    let (number, peer, second) = match env::args().nth(1).as_deref() {
        Some("alone") => (0, None, None),
        Some("first") => {
            let ((ours, theirs), mut command) =
                (UnixStream::pair()?, Command::new(env::current_exe()?));
            command.arg("second").env("NCCL_HOSTID", "second").stdin(OwnedFd::from(theirs));
            (0, Some(ours), Some(command.spawn()?))
        }
        Some("second") => (1, Some(io::stdin().as_fd().try_clone_to_owned()?.into()), None),
        _ => return Err("usage: nccl_ranks alone|first".into()),
    };
    peer.iter().try_for_each(|peer| peer.set_read_timeout(Some(Duration::from_secs(20))))?;
    let (context, device) = (Context::new(0)?, CudaContext::new(0)?);
    // SAFETY: there is one stream.
    unsafe { device.disable_event_tracking() };
    let rank = Rank { number, peer: peer.map(Arc::new), context, stream: device.new_stream()? };

    (0..24).try_for_each(|order| rank.drop_in_order(order))?;
    rank.remove_its_nodes()?;
    rank.fail_the_capture()?;
    rank.reduce_temporaries()?;
    rank.leave_a_replay()?;
    device.check_err()?;
    assert!(
        second.map(|mut second| second.wait()).transpose()?.is_none_or(|status| status.success())
    );
    Ok(())
}
