//! The checking mode, in which a launch names the step that faults or writes a float that is not finite.

use std::{env, sync::Arc};

use cuda_handles::Result;

use super::Replay;
use crate::{
    base::error::invalid,
    flow::Description,
    probe::{Checker, Probes},
    stream::Stream,
};

const VARIABLE: &str = "CUDA_GRAPH_CHECK";

/// What the launches of a replay check: see [`Replay::set_checking`]. Each replay starts with what the environment variable
/// `CUDA_GRAPH_CHECK` says, which is `off`, `faults` or `floats`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checking {
    /// Nothing, at no cost.
    #[default]
    Off,
    /// A [`DeviceFault`](crate::ErrorKind::DeviceFault) names the step, its kernel, its arguments and its pass.
    Faults,
    /// As `Faults`, and a launch gives [`NotFinite`](crate::ErrorKind::NotFinite) for the first step that turns a finite
    /// element of a buffer of floats into a NaN or an infinity. The launch still runs to its end.
    Floats,
}

impl Checking {
    pub(super) fn from_environment() -> Result<Self> {
        match &*env::var_os(VARIABLE).unwrap_or_default().to_string_lossy() {
            "" | "off" => Ok(Self::Off),
            "faults" => Ok(Self::Faults),
            "floats" => Ok(Self::Floats),
            other => Err(invalid(format!("the environment variable {VARIABLE} is {other:?}"))
                .advising("set it to `off`, `faults` or `floats`")),
        }
    }

    pub(super) fn probes(self, description: &Description) -> Result<Option<Arc<Probes>>> {
        let checker = (self != Self::Off).then(|| Checker::new(description, self == Self::Floats));
        Ok(checker.transpose()?.map(|it| Arc::new(Probes::Checker(it))))
    }
}

impl Replay {
    /// Turns the checking mode on or off. In it the steps run one at a time, and each call that launches or resumes waits for
    /// its stream, and gives the error that the check has found. So no step may wait for what the calling thread does later.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let x = DeviceBuffer::<f32>::zeroed(&context, 4)?;
    /// let mut replay = Replay::builder(&context).program(|p| p.run(Fill::new(&x, f32::NAN)?.label("spoil")))?;
    /// replay.set_checking(debug::Checking::Floats)?;
    /// let error = replay.launch(&stream).unwrap_err();
    /// assert_eq!((error.kind(), error.label()), (ErrorKind::NotFinite, Some("spoil")));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Within [`profile`](Self::profile).
    pub fn set_checking(&mut self, checking: Checking) -> Result<()> {
        let probes = match self.probes.as_deref() {
            None | Some(Probes::Checker(_)) => checking.probes(&self.description),
            Some(_) => {
                Err(invalid("it is being profiled").advising("set the mode before or after that"))
            }
        };
        probes
            .map(|it| self.set_probes(it))
            .map_err(|error| error.reporting("set a replay's checking mode"))
    }

    pub(super) fn checking(&self) -> Checking {
        match self.probes.as_deref() {
            Some(Probes::Checker(checker)) if checker.scans() => Checking::Floats,
            Some(Probes::Checker(_)) => Checking::Faults,
            _ => Checking::Off,
        }
    }

    /// In the checking mode, waits for the launch that has just been queued.
    #[inline]
    pub(super) fn check_launch(&self, stream: &Stream) -> Result<()> {
        let Some(Probes::Checker(checker)) = self.probes.as_deref() else { return Ok(()) };
        checker.verdict(&self.selected().assembly.suspects, stream.synchronize())
    }
}
