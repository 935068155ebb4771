//! Loom models of the queue and of the thread's loop. `cargo xtask test` runs them.
//!
//! Each model names a weakening of the code that makes it fail.
#![allow(unsafe_code)]

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use loom::{cell::UnsafeCell, sync::mpsc, thread};

use super::{
    queue::{self, JobQueue},
    thread::{Cleanup, Job, State},
};

/// The order in which payloads were dropped. Loom cannot see this lock, so it orders nothing.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    fn payload(&self, name: u8) -> Payload {
        let cell = UnsafeCell::new(0);
        // SAFETY: nobody else has the cell yet.
        cell.with_mut(|value| unsafe { *value = name });
        Payload { name: cell, log: self.clone() }
    }

    fn job(&self, name: u8) -> Job {
        let payload = self.payload(name);
        Job::new(|_: &mut State| drop(payload))
    }

    fn dropped(&self) -> Vec<u8> {
        self.0.lock().unwrap().clone()
    }

    fn sorted(&self) -> Vec<u8> {
        let mut names = self.dropped();
        names.sort_unstable();
        names
    }
}

/// Loom fails the model if the drop is not ordered after the write of the name.
struct Payload {
    name: UnsafeCell<u8>,
    log: Log,
}

impl Drop for Payload {
    fn drop(&mut self) {
        // SAFETY: a drop has the only reference.
        let name = self.name.with(|value| unsafe { *value });
        self.log.0.lock().unwrap().push(name);
    }
}

/// Runs `scenario` beside the real loop, stops the loop, and drops whatever was left queued.
fn with_cleanup(scenario: fn(&Arc<Cleanup>, &Log), expected: &'static [u8]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let (cleanup, log) =
            (Arc::new(Cleanup::new(crate::base::this_thread::ThreadKind::Cleanup)), Log::default());
        let shared = cleanup.clone();
        let worker = thread::spawn(move || drop(shared.run()));
        scenario(&cleanup, &log);
        cleanup.stop(Duration::MAX);
        worker.join().unwrap();
        drop(cleanup);
        assert_eq!(log.sorted(), expected, "each payload is dropped exactly once");
    });
}

/// Fails if the push's `Release` or the take's `Acquire` is `Relaxed`.
#[test]
fn several_producers_against_the_drain() {
    loom::model(|| {
        let (queue, log) = (Arc::new(JobQueue::new()), Log::default());
        let producers = [&[1, 2][..], &[3]].map(|names| {
            let (queue, log) = (queue.clone(), log.clone());
            thread::spawn(move || {
                for &name in names {
                    let payload = log.payload(name);
                    queue.push(queue::Job::new(|(): &mut ()| drop(payload)));
                }
            })
        });
        queue.take().for_each(|job| job.run(&mut ()));
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        queue.take().for_each(|job| job.run(&mut ()));

        assert_eq!(log.sorted(), [1, 2, 3]);
        let first: Vec<_> = log.dropped().into_iter().filter(|&name| name != 3).collect();
        assert_eq!(first, [1, 2], "one producer's jobs keep their order");
    });
}

/// Fails if a flush is answered before the loop's own pushes have run.
#[test]
fn a_push_from_inside_a_drain_is_covered_by_the_flush() {
    with_cleanup(
        |cleanup, log| {
            let (outer, inner, last) = (cleanup.clone(), cleanup.clone(), log.job(1));
            let second = Job::new(move |_: &mut State| inner.push(last));
            cleanup.push(Job::new(move |_: &mut State| outer.push(second)));
            cleanup.flush();
            assert_eq!(log.dropped(), [1]);
        },
        &[1],
    );
}

/// Fails if a push wakes the thread before it links its job.
#[test]
fn no_wake_up_is_lost() {
    with_cleanup(
        |cleanup, log| {
            let (ran, runs) = mpsc::channel();
            let job = |name| {
                let (payload, ran) = (log.payload(name), ran.clone());
                Job::new(move |_: &mut State| {
                    drop(payload);
                    ran.send(()).unwrap();
                })
            };
            let (other, theirs) = (cleanup.clone(), job(2));
            let producer = thread::spawn(move || other.push(theirs));
            cleanup.push(job(1));
            // Nothing else wakes the thread from here on.
            runs.recv().unwrap();
            runs.recv().unwrap();
            producer.join().unwrap();
        },
        &[1, 2],
    );
}

/// Fails if a flush is answered outside the lock.
#[test]
fn a_flush_waits_for_earlier_pushes_and_sees_their_effects() {
    struct Shared(UnsafeCell<bool>);
    // SAFETY: loom fails the model if two accesses are not ordered.
    unsafe impl Sync for Shared {}

    fn push_and_flush(cleanup: &Cleanup, payload: Payload) {
        let shared = Arc::new(Shared(UnsafeCell::new(false)));
        let written = shared.clone();
        cleanup.push(Job::new(move |_: &mut State| {
            drop(payload);
            // SAFETY: as for `Shared`.
            written.0.with_mut(|value| unsafe { *value = true });
        }));
        cleanup.flush();
        // SAFETY: as for `Shared`.
        assert!(shared.0.with(|value| unsafe { *value }));
    }

    with_cleanup(
        |cleanup, log| {
            let (other, theirs) = (cleanup.clone(), log.payload(2));
            let flusher = thread::spawn(move || push_and_flush(&other, theirs));
            push_and_flush(cleanup, log.payload(1));
            flusher.join().unwrap();
        },
        &[1, 2],
    );
}

/// Fails if `stop` wakes the thread before it raises its flag, or does not wait for the loop.
#[test]
fn nothing_runs_after_a_shutdown_and_no_flush_hangs() {
    with_cleanup(
        |cleanup, log| {
            let (other, theirs) = (cleanup.clone(), log.job(2));
            let racer = thread::spawn(move || {
                other.push(theirs);
                other.flush();
            });
            cleanup.push(log.job(1));
            cleanup.stop(Duration::MAX);
            let at_shutdown = log.dropped();
            racer.join().unwrap();
            assert_eq!(log.dropped(), at_shutdown);
        },
        &[1, 2],
    );
}
