//! Launches that yield, and launches that start at a label.
//!
//! What is left of a program from a label on is a graph of its own, so the program's graph needs no
//! way to skip its start. That graph belongs to a follower: a replay with no slots of its own, which
//! takes this one's values.

use std::{fmt, mem, sync::Arc};

use cuda_handles::{Completion, Error, ErrorKind, Launches, Result, unwitnessed};

use super::{
    Replay,
    budget::Budget,
    parameter::{Bound, ParameterIndex},
    plan::{Plan, Wiring},
    rebind::Bindings,
    ring::{Output, Outputs},
};
use crate::stream::Stream;

/// Names a checkpoint or a resume point of a [program](crate::flow).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label(pub u32);

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How a launch ended, from [`Outputs::status`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a program that has yielded has not finished"]
pub enum Status {
    /// It ran to its end.
    Done,
    /// It stopped because the flag of this checkpoint was raised.
    Yielded(Label),
}

impl Status {
    /// As the helper kernels pass it on.
    pub(crate) fn encode(self) -> u64 {
        match self {
            Self::Done => 0,
            Self::Yielded(Label(number)) => 1 << u32::BITS | u64::from(number),
        }
    }

    fn decode(word: u64) -> Self {
        if word == 0 { Self::Done } else { Self::Yielded(Label(word as u32)) }
    }
}

impl Outputs {
    /// How the launch ended. Without checkpoints that is always [`Done`](Status::Done).
    pub fn status(&self) -> Result<Status> {
        self.status.map_or(Ok(Status::Done), |status| Ok(Status::decode(self.read(status)?[0])))
    }
}

/// What a replay knows of its program.
pub(crate) struct Program {
    /// If it has checkpoints.
    pub(crate) status: Option<Output<u64>>,
    /// What runs from a label on.
    pub(crate) rest: Box<dyn Fn(Label) -> Result<Wiring> + Send + Sync>,
}

struct Follower {
    label: Label,
    replay: Replay,
    /// Whether it was launched since parameters were last set.
    is_recent: bool,
}

#[derive(Default)]
pub(super) struct Followers {
    all: Vec<Follower>,
    /// If a follower was launched last, its launches.
    pub(super) latest: Option<Launches>,
}

impl Followers {
    /// Leaves none that holds other values than these. Those that are out of use go, so that they do
    /// not slow every later change.
    #[inline]
    pub(super) fn keep_up(&mut self, values: &[Bound]) {
        if !self.all.is_empty() {
            self.all.retain_mut(|follower| {
                mem::take(&mut follower.is_recent)
                    && unwitnessed(|| follower.replay.adopt(values)).is_ok()
            });
        }
    }

    pub(super) fn superseded(&self) -> impl Iterator<Item = Budget> {
        self.all.iter().map(|follower| follower.replay.superseded())
    }
}

impl Replay {
    fn adopt(&mut self, values: &[Bound]) -> Result<()> {
        let pairs = values.iter().zip(&self.values).enumerate();
        let changed = pairs.filter(|(_, (new, old))| !Arc::ptr_eq(new, old));
        let mut bindings: Bindings =
            changed.map(|(index, (new, _))| (ParameterIndex(index), new.clone())).collect();
        self.bind(&mut bindings).map(drop)
    }

    fn follower(&self, label: Label) -> Result<Follower> {
        let Plan { id, context, names, slots, budget, options, program, .. } = &*self.plan;
        let program = (program.as_ref()).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "it has no program, and so no labels")
        })?;
        let plan = Plan {
            id: *id,
            context: context.clone(),
            wiring: (program.rest)(label)?,
            program: None,
            names: names.clone(),
            rings: Vec::new(),
            slots: *slots,
            budget: *budget,
            options: options.clone(),
        };
        Ok(Follower {
            label,
            replay: Self::of(Arc::new(plan), self.values.clone())?,
            is_recent: true,
        })
    }

    /// As [`step`](Self::step), for a launch that starts at a resume point of the replay's
    /// [program](crate::flow), or at a checkpoint's entry test. Any label can be resumed at any time.
    ///
    /// Nothing before the label runs, and no condition is read on the way in: a loop around it is in
    /// mid-pass, and a branch around it is taken. Later passes run whole.
    ///
    /// The first resume of a label describes the steps from there on again and instantiates a graph of
    /// them, even if [rebuilds](Self::allow_rebuilds) are forbidden. That is kept for the next, unless
    /// parameters are set twice in between.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if the program has no such label.
    pub fn resume(&mut self, label: Label, stream: &Stream) -> Result<Completion<Outputs>> {
        self.launch_from(label, stream)
            .map_err(|error| error.attempting(format_args!("resume a replay at label {label}")))?;
        self.completion(stream)
    }

    fn launch_from(&mut self, label: Label, stream: &Stream) -> Result<()> {
        self.free_outputs()?;
        let known = self.followers.all.iter().position(|follower| follower.label == label);
        let index = known.unwrap_or(self.followers.all.len());
        if known.is_none() {
            self.followers.all.push(self.follower(label)?);
        }
        let Followers { all, latest } = &mut self.followers;
        let Follower { replay, is_recent, .. } = &mut all[index];
        *is_recent = true;
        replay.adopt(&self.values)?;
        replay
            .running
            .exec
            .follow(&latest.clone().unwrap_or_else(|| self.running.exec.launches()))?;
        replay.launch(stream)?;
        *latest = Some(replay.running.exec.launches());
        Ok(())
    }
}
