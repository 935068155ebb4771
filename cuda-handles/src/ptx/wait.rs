//! What is known of a kernel's `griddepcontrol.wait`.

use std::fmt;

/// Whether a loaded kernel waits on the device for the kernels before it, or else why it is not
/// known to.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum GridWait {
    /// Each thread does, before it touches memory. So a programmatic edge orders it as an ordinary
    /// one would.
    First,
    /// It has a wait where its author saw fit.
    Own,
    /// Another library has put it behind a programmatic edge, which says nothing of any further
    /// one.
    Inherited,
    #[default]
    MachineCode,
    OldDevice,
    NotAskedFor,
    Unreadable,
    OthersControl,
    Lockstep,
    Cached,
    Rejected,
}

/// The words follow "the kernel".
impl fmt::Display for GridWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::First => "waits before it touches memory",
            Self::Own => "has a wait of its own, and may touch memory before that",
            Self::Inherited | Self::MachineCode => "is machine code or another library's",
            Self::OldDevice => "is on a GPU before compute capability 9.0",
            Self::NotAskedFor => "was loaded unchanged",
            Self::Unreadable => "is of PTX that could not be read in full",
            Self::OthersControl => "is of PTX that has a `griddepcontrol` of its own",
            Self::Lockstep => "is of PTX for a target before sm_70 that may need warps in lockstep",
            Self::Cached => "reads constant memory or a texture, which a wait does not order",
            Self::Rejected => "is of PTX that did not compile with a wait",
        })
    }
}
