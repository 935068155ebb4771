//! The checking mode, in which a launch names the step that faults or writes a float that is not
//! finite.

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

/// What the launches of a replay check. [`Replay::set_checking`] sets it, and says what it costs.
///
/// Each replay starts with the mode in the environment variable `CUDA_GRAPH_CHECK`, which is `off`,
/// `faults` or `floats`. So a program can be checked without a change to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checking {
    /// Nothing, at no cost.
    #[default]
    Off,
    /// A [`DeviceFault`](crate::ErrorKind::DeviceFault) names the step, its kernel, its arguments
    /// and its pass.
    Faults,
    /// As `Faults`, and a launch gives [`NotFinite`](crate::ErrorKind::NotFinite) for the first
    /// step that writes a NaN or an infinity. The launch still runs to its end.
    ///
    /// Each buffer that a step may write is scanned before and after the step, for an element that
    /// was finite and no longer is. So what a buffer held before is no false alarm, and a NaN that
    /// replaces a NaN goes unnoticed.
    ///
    /// A buffer is scanned if its element type is `f64`, `f32`, `f16`, `bf16` or one of the 8-bit
    /// floats. Structs, floats that are not aligned, and the untyped arguments of another library's
    /// kernels are not, nor is a block that is [recorded for each
    /// graph](crate::blocks#blocks-that-are-recorded-for-each-graph).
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
        Ok(checker.transpose()?.map(|it| Arc::new(Probes::Checker(Box::new(it)))))
    }
}

impl Replay {
    /// Turns the checking mode on or off, which finds the step that faults or writes a NaN.
    ///
    /// A device fault ends all work on the GPU, and the driver does not say which kernel caused it.
    /// In the checking mode, each call that launches or resumes waits for its stream, and gives an
    /// error that names the step, its kernel, its arguments and its pass:
    ///
    /// ```text
    /// cannot pass the check of a launch: step 3 `grow`, in passes 1, 2 of its loops from the outermost
    /// in, wrote an infinity to element 71 of 100 f32 at 0x7f52e4000200; it is kernel `scale` on
    /// (2, 1, 1) blocks of (64, 1, 1) threads, with (100 f32 at 0x7f52e4000200, 1000000.0, 100); if that
    /// is meant, check only for faults
    /// ```
    ///
    /// Passes are counted from 0, and [`Error::label`](crate::Error::label) gives the step's label.
    ///
    /// ```
    /// # use cuda_graph::*;
    /// # let context = Context::with_driver(cuda_sim::Sim::new()?.driver(), 0)?;
    /// # let stream = Stream::new(&context)?;
    /// let x = DeviceBuffer::<f32>::zeroed(&context, 4)?;
    /// let spoil = Fill::new(&x, f32::NAN)?.label("spoil");
    /// let mut replay = Replay::builder(&context).program(|p| p.run(spoil))?;
    /// replay.set_checking(debug::Checking::Floats)?;
    /// let error = replay.launch(&stream).unwrap_err();
    /// assert_eq!((error.kind(), error.label()), (ErrorKind::NotFinite, Some("spoil")));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Limits
    /// - The steps run one at a time, and the launching call waits. So no step may wait for another
    ///   that is beside it, or for what the calling thread does later.
    /// - Each rebind or written input takes a new graph.
    /// - An access past the end of a buffer faults only if nothing is mapped there. [Other
    ///   tools](crate::debug#other-tools) find the rest.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) within [`profile`](Self::profile).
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
