//! Each driver call of each public operation fails in turn. The operation then gives that error, leaves
//! everything as it was and can be repeated, or else it has had its whole effect. The rig finds leaks.
//!
//! With `CUDA_SUITE_BACKEND=gpu` the failures are injected in front of the real driver.

mod blocks;
mod copies;
mod graphs;
mod injector;
mod objects;
mod programs;
mod replays;
mod scene;

use std::{fmt::Debug, mem};

use cuda_graph::{DeviceBuffer, Fill, PinnedBuffer, Result};
use cuda_suite::{Outcome, Rig, wants_gpu};

use self::injector::{Injector, failing};
use crate::FAILURE;

/// The memory that all operations work on.
struct Words {
    /// Most work folds into this.
    state: DeviceBuffer<u32>,
    other: DeviceBuffer<u32>,
    pinned: PinnedBuffer<u32>,
    /// Whatever an operation wants compared besides.
    notes: Vec<String>,
}

impl Words {
    fn new(t: &Rig) -> Result<Self> {
        let (state, other, pinned) = (t.word(0)?, t.word(9)?, PinnedBuffer::zeroed(&t.context, 1)?);
        Ok(Self { state, other, pinned, notes: Vec::new() })
    }

    /// What the buffers hold. It leaves them as they were at first.
    fn take(&self, t: &Rig) -> Result<[u32; 3]> {
        t.stream.synchronize()?;
        let pinned = mem::take(&mut self.pinned.write()?[0]);
        let words = [self.state.to_vec()?[0], self.other.to_vec()?[0], pinned];
        t.stream.submit(Fill::new(&self.state, 0)?)?;
        t.stream.submit(Fill::new(&self.other, 9)?)?;
        t.stream.synchronize().map(|()| words)
    }

    fn note(&mut self, value: impl Debug) {
        self.notes.push(format!("{value:?}"));
    }
}

/// The objects that an operation uses or changes.
trait Subject: Sized {
    fn new(t: &Rig, w: &Words) -> Result<Self>;

    /// As `new`, for the next attempt. It can keep what is slow to make and does not change.
    fn renew(&self, t: &Rig, w: &Words) -> Result<Self> {
        Self::new(t, w)
    }

    /// All that can be seen of it. A second call must see the same.
    fn observe(&mut self, _: &Rig, _: &Words) -> Result<String> {
        Ok(String::new())
    }
}

impl Subject for () {
    fn new(_: &Rig, _: &Words) -> Result<Self> {
        Ok(())
    }
}

/// What a failed operation leaves.
#[derive(Clone, Copy, PartialEq)]
enum Leaves {
    Nothing,
    /// Its work may have been queued, as its documentation says.
    AllOrNothing,
    /// It takes several launches or calls, and those before the failure stand. It can still be repeated.
    Part,
}

type Attempt<'a, S> = &'a dyn Fn(&Rig, &mut Words, &mut S) -> Result<()>;

fn observe(t: &Rig, w: &mut Words, subject: &mut impl Subject) -> Result<String> {
    Ok(format!("{:?} {:?}, {}", w.take(t)?, mem::take(&mut w.notes), subject.observe(t, w)?))
}

fn fail_in_turn<S: Subject>(
    (t, injector): (&Rig, &dyn Injector),
    name: &str,
    leaves: Leaves,
    operation: Attempt<'_, S>,
) -> Outcome {
    let w = &mut Words::new(t)?;
    let s = &mut S::new(t, w)?;
    let before = observe(t, w, s)?;
    operation(t, w, s).unwrap_or_else(|error| panic!("{name}: {error}"));
    let after = observe(t, w, s)?;
    for calls in 0.. {
        *w = Words::new(t)?;
        *s = s.renew(t, w)?;
        let (outcome, has_struck) = failing(injector, calls, || operation(t, w, s));
        if let Err(error) = outcome {
            assert_eq!(error.code(), Some(FAILURE), "{name}: {error}");
            if leaves == Leaves::Part {
                w.take(t).map(|_| w.notes.clear())?;
            } else {
                let left = observe(t, w, s)
                    .unwrap_or_else(|later| panic!("{name}: {error}, then {later}"));
                if leaves == Leaves::Nothing || left != after {
                    assert_eq!(left, before, "{name}: {error}");
                }
            }
            operation(t, w, s).unwrap_or_else(|later| panic!("{name}: {error}, then {later}"));
            assert_eq!(observe(t, w, s)?, after, "{name}, after {error}");
        } else {
            assert_eq!(
                observe(t, w, s)?,
                after,
                "{name}, which has hidden the failure of call {calls}"
            );
        }
        if !has_struck {
            // On a GPU, all its calls can be spared ones.
            assert!(calls > 0 || wants_gpu(), "{name} does not call the driver");
            break;
        }
    }
    Ok(())
}

/// Each operation may use the rig, the words and the subject by the names that come first. Those that make
/// hundreds of calls start with `on_wrapper:`, which spares the calls that only prepare the thread.
macro_rules! sweep {
    ($t:ident, $($rest:tt)+) => { sweep! { on_driver: $t, $($rest)+ } };
    ($on:ident: $t:ident, $w:ident, $s:ident: $subject:ty, $leaves:ident: $($operation:expr;)+) => {$(
        #[allow(unused_variables)]
        $crate::sweep::injector::$on(|t, injector| {
            $crate::sweep::fail_in_turn::<$subject>(
                (t, injector),
                stringify!($operation),
                $crate::sweep::Leaves::$leaves,
                &|$t, $w, $s| $operation.map(drop),
            )
        });
    )+};
}
use sweep;
