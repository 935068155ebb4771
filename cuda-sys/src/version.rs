//! CUDA version numbers.

use std::fmt;

/// A CUDA version, of a driver or of one function's ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(i32);

impl Version {
    /// The oldest driver that [`Driver`](crate::Driver) accepts.
    pub const OLDEST_SUPPORTED: Self = Self::new(12, 4);

    /// The version `major.minor`.
    pub const fn new(major: u8, minor: u8) -> Self {
        Self(major as i32 * 1000 + minor as i32 * 10)
    }

    /// Reads the driver's encoding, in which 12.4 is 12040.
    pub const fn from_raw(raw: i32) -> Self {
        Self(raw)
    }

    /// The driver's encoding.
    pub const fn as_raw(self) -> i32 {
        self.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}
