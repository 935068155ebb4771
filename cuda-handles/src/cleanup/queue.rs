//! An intrusive lock-free queue of closures, with many producers and one consumer.
//!
//! - A [`Job`] is one allocation, made ahead of time, so a push neither allocates nor locks.
//! - The list is a stack. The consumer takes all of it in one swap and reverses it, so jobs run in
//!   the order of their pushes, and no pointer is ever compared after its node was freed.
//! - A push releases and a take acquires: all that was written before a job was pushed is visible
//!   when it runs. Later pushes are read-modify-writes, and so continue each release sequence.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    ffi::c_void,
    mem::{ManuallyDrop, MaybeUninit},
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::base::sync::AtomicPtr;

struct Header<S> {
    next: AtomicPtr<Header<S>>,
    /// Frees the node, and runs its closure if given the state, else drops it.
    finish: unsafe fn(NonNull<Header<S>>, Option<&mut S>),
}

#[repr(C)]
struct Node<S, F> {
    header: Header<S>,
    closure: F,
}

/// Room for a header at the start of a shared value, for [`Job::dropping`].
#[repr(transparent)]
pub(crate) struct JobSpace<S>(UnsafeCell<MaybeUninit<Header<S>>>);

// SAFETY: only the value's one job touches it.
unsafe impl<S> Sync for JobSpace<S> {}

impl<S> JobSpace<S> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self(UnsafeCell::new(MaybeUninit::uninit()))
    }
}

impl<S> std::fmt::Debug for JobSpace<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JobSpace")
    }
}

/// A closure that runs once, on the consumer's state `S`.
pub(crate) struct Job<S>(NonNull<Header<S>>);

// SAFETY: a job owns its node, whose closure `Job::new` requires to be `Send`.
unsafe impl<S> Send for Job<S> {}

impl<S> Job<S> {
    #[inline]
    pub(crate) fn new<F: FnOnce(&mut S) + Send + 'static>(closure: F) -> Self {
        unsafe fn finish<S, F: FnOnce(&mut S)>(header: NonNull<Header<S>>, state: Option<&mut S>) {
            // SAFETY: the header starts the `Node<S, F>` boxed below, and its one owner calls this
            // once.
            let node = unsafe { Box::from_raw(header.cast::<Node<S, F>>().as_ptr()) };
            if let Some(state) = state {
                (node.closure)(state);
            }
        }
        let header = Header { next: AtomicPtr::new(ptr::null_mut()), finish: finish::<S, F> };
        Self(NonNull::from(Box::leak(Box::new(Node { header, closure }))).cast())
    }

    /// A job that only drops `shared`, and lives in it.
    ///
    /// # Safety
    /// `T` starts with a [`JobSpace<S>`], which no other job has had.
    #[inline]
    pub(crate) unsafe fn dropping<T: Send + Sync + 'static>(shared: Arc<T>) -> Self {
        unsafe fn finish<S, T>(header: NonNull<Header<S>>, _: Option<&mut S>) {
            // SAFETY: the header has the address that `into_raw` gave below, and its one owner
            // calls this once.
            drop(unsafe { Arc::from_raw(header.cast::<T>().as_ptr()) });
        }
        let header = Arc::into_raw(shared).cast_mut().cast::<Header<S>>();
        // SAFETY: the caller promises that the value starts with an unused `JobSpace`, whose cell
        // may be written through a shared pointer. An `Arc` is never null.
        unsafe {
            header.write(Header { next: AtomicPtr::new(ptr::null_mut()), finish: finish::<S, T> });
            Self(NonNull::new_unchecked(header))
        }
    }

    pub(crate) fn run(self, state: &mut S) {
        let header = ManuallyDrop::new(self).0;
        // SAFETY: this job owned the node and will not touch it again.
        unsafe { (header.as_ref().finish)(header, Some(state)) }
    }

    pub(crate) fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// # Safety
    /// `raw` came from `into_raw` of a `Job<S>`, and is used once.
    pub(crate) unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: `into_raw` never gives null.
        Self(unsafe { NonNull::new_unchecked(raw.cast()) })
    }

    fn next(&self) -> &AtomicPtr<Header<S>> {
        // SAFETY: the node lives as long as its job.
        unsafe { &self.0.as_ref().next }
    }
}

impl<S> Drop for Job<S> {
    fn drop(&mut self) {
        // SAFETY: this job owns the node and will not touch it again.
        unsafe { (self.0.as_ref().finish)(self.0, None) }
    }
}

pub(crate) struct JobQueue<S> {
    newest: AtomicPtr<Header<S>>,
}

impl<S> JobQueue<S> {
    pub(crate) fn new() -> Self {
        Self { newest: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Returns whether the queue was empty. If it was not, whoever filled it wakes the consumer.
    pub(crate) fn push(&self, job: Job<S>) -> bool {
        let job = ManuallyDrop::new(job);
        let mut newest = self.newest.load(Relaxed);
        loop {
            job.next().store(newest, Relaxed);
            match self.newest.compare_exchange_weak(newest, job.0.as_ptr(), Release, Relaxed) {
                Ok(_) => return newest.is_null(),
                Err(now) => newest = now,
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.newest.load(Relaxed).is_null()
    }

    /// Takes every job pushed so far.
    pub(crate) fn take(&self) -> JobList<S> {
        let mut oldest = ptr::null_mut();
        for job in JobList(self.newest.swap(ptr::null_mut(), Acquire)) {
            job.next().store(oldest, Relaxed);
            oldest = job.into_raw().cast();
        }
        JobList(oldest)
    }
}

impl<S> Drop for JobQueue<S> {
    fn drop(&mut self) {
        drop(self.take());
    }
}

/// Owns a list of jobs that has left the queue.
pub(crate) struct JobList<S>(*mut Header<S>);

impl<S> Iterator for JobList<S> {
    type Item = Job<S>;

    fn next(&mut self) -> Option<Job<S>> {
        let job = Job(NonNull::new(self.0)?);
        self.0 = job.next().load(Relaxed);
        Some(job)
    }
}

impl<S> Drop for JobList<S> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
