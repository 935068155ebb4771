//! Threads that keep graphs in flight on streams of their own, so that the context is never idle.

use std::{
    error::Error,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use cuda_graph::{
    Completion, DeviceBuffer, DevicePtr, Executable, Graph, Grid, Result, Stream, transfer,
};

use crate::Rig;

/// A thread's first launches are a warm-up. The work beside the traffic starts after them.
const WARM_UP: usize = 2;

/// How much work is kept in flight.
#[derive(Clone, Copy)]
pub struct Traffic {
    /// Each has a thread of its own.
    pub streams: usize,
    /// How long one graph runs. It is a chain of so many kernels that pause for a millisecond.
    pub milliseconds: u32,
    /// The traffic ends by itself after this long, so that work which waits for it again and again ends too.
    pub limit: Duration,
}

/// What the threads saw after their warm-up.
#[derive(Default)]
pub struct TrafficLog {
    /// How long each launch call took.
    pub launches: Vec<Duration>,
    /// The longest time between two launches of one thread. It also shows a stall that fell on a wait.
    pub longest_turn: Duration,
    /// How many launches returned to find that all the traffic before them had ended. That takes a call
    /// that holds up every thread's launches, or a host with no core to spare.
    pub gaps: usize,
}

impl TrafficLog {
    /// Adds what another thread, or another round, saw.
    pub fn merge(&mut self, other: Self) {
        self.launches.extend(other.launches);
        self.longest_turn = self.longest_turn.max(other.longest_turn);
        self.gaps += other.gaps;
    }
}

/// Raises a flag when it is dropped, so that threads which watch it end after an error or a panic too.
pub(crate) struct RaiseOnDrop<'a>(pub &'a AtomicBool);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// What one thread launches.
struct Source {
    stream: Stream,
    exec: Executable,
    /// Each kernel takes one from it.
    count: DeviceBuffer<u32>,
    /// The end of the latest launch.
    latest: Mutex<Completion>,
}

impl Source {
    fn new(t: &Rig, milliseconds: u32) -> Result<Self> {
        let pause = t.kernels.module.kernel::<(DevicePtr<u32>,)>("count_down_slowly")?;
        let (mut graph, count, mut last) = (Graph::new(&t.context)?, t.word(u32::MAX)?, None);
        for _ in 0..milliseconds {
            // SAFETY: one thread touches the buffer's one word.
            let launch = unsafe { pause.launch(Grid::new(1, 1), (&count,)) };
            last = Some(graph.add(launch, last.as_ref().as_slice())?);
        }
        let stream = Stream::non_blocking(&t.context)?;
        let latest = Mutex::new(stream.completion()?);
        Ok(Self { stream, exec: graph.instantiate()?, count, latest })
    }

    fn latest(&self) -> Completion {
        self.latest.lock().unwrap().clone()
    }
}

/// What the threads share.
struct Flow {
    sources: Vec<Source>,
    traffic: Traffic,
    warm_threads: AtomicUsize,
    is_over: AtomicBool,
}

impl Flow {
    fn has_run_dry(&self) -> Result<bool> {
        self.sources.iter().try_fold(true, |is_dry, it| Ok(is_dry && it.latest().is_done()?))
    }

    /// Queues each graph when the one before is half done.
    fn feed(&self, source: &Source) -> Result<TrafficLog> {
        let (mut log, mut launches, mut turn) = (TrafficLog::default(), 0, Instant::now());
        let (Traffic { milliseconds, limit, .. }, mut warm_since) = (self.traffic, None::<Instant>);
        while !self.is_over.load(Relaxed) && warm_since.is_none_or(|it| it.elapsed() < limit) {
            let (before, start) = (source.latest(), Instant::now());
            source.exec.launch(&source.stream)?;
            let end = Instant::now();
            launches += 1;
            if launches > WARM_UP {
                log.launches.push(end - start);
                log.longest_turn = log.longest_turn.max(end - turn);
                log.gaps += usize::from(before.is_done()? && self.has_run_dry()?);
            } else if launches == WARM_UP {
                self.warm_threads.fetch_add(1, Relaxed);
                warm_since = Some(end);
            }
            turn = end;
            let completion = source.stream.completion()?;
            *source.latest.lock().unwrap() = completion;
            before.wait()?;
            // A thread that went straight from its wait to its launch would sit out most stalls in the wait.
            thread::sleep(Duration::from_millis(milliseconds.into()) / 2);
        }
        let mut left = [0];
        transfer::copy(&source.count, &mut left, Some(&source.stream))?;
        let kernels = launches as u32 * milliseconds;
        assert_eq!(left, [u32::MAX - kernels], "the traffic computed a wrong result");
        Ok(log)
    }
}

impl Traffic {
    /// Runs `work` on this thread, with the traffic flowing from before its start until after its end.
    pub fn beside<T>(
        self,
        t: &Rig,
        work: impl FnOnce() -> Result<T, Box<dyn Error>>,
    ) -> Result<(T, TrafficLog), Box<dyn Error>> {
        let Self { streams, milliseconds, .. } = self;
        let flow = &Flow {
            sources: (0..streams).map(|_| Source::new(t, milliseconds)).collect::<Result<_>>()?,
            traffic: self,
            warm_threads: AtomicUsize::new(0),
            is_over: AtomicBool::new(false),
        };
        thread::scope(|scope| {
            let stop = RaiseOnDrop(&flow.is_over);
            let threads =
                Vec::from_iter(flow.sources.iter().map(|it| scope.spawn(move || flow.feed(it))));
            while flow.warm_threads.load(Relaxed) < streams
                && !threads.iter().any(|thread| thread.is_finished())
            {
                thread::sleep(Duration::from_millis(1));
            }
            let (value, mut log) = (work()?, TrafficLog::default());
            drop(stop);
            for thread in threads {
                log.merge(thread.join().unwrap()?);
            }
            Ok((value, log))
        })
    }
}
