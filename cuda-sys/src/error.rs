//! Why the driver could not be opened, or a call failed.

use std::fmt;

use crate::{CUresult, Version};

/// Why the driver could not be opened, or a call failed.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver's library could not be opened. Holds what the system's loader said.
    #[error("cannot open the CUDA driver ({0}); is NVIDIA's driver installed?")]
    NoDriver(String),
    /// The driver sees no GPU.
    #[error("the CUDA driver found no device; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    NoDevice,
    /// The driver has this version, which is below [`Version::OLDEST_SUPPORTED`].
    #[error("the driver supports CUDA {0}, and {needed} or later is needed; update it", needed = Version::OLDEST_SUPPORTED)]
    DriverTooOld(Version),
    /// The driver lacks a function.
    #[error("the CUDA driver lacks {function} as CUDA {version} defines it")]
    MissingSymbol {
        /// The function's name, without a version.
        function: &'static str,
        /// The ABI that was asked for.
        version: Version,
    },
    /// A function returned something other than `CUDA_SUCCESS`.
    #[error("{function} returned {code}")]
    Call {
        /// The function's name, without a version.
        function: &'static str,
        /// What it returned.
        code: CUresult,
    },
}

/// As it is displayed, which names the code, since that is what a `main` that returns it prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// The driver's result code, if a call returned one.
    pub fn code(&self) -> Option<CUresult> {
        match *self {
            Self::Call { code, .. } => Some(code),
            _ => None,
        }
    }
}

macro_rules! results {
    ($($name:ident)*) => {
        impl CUresult {
            /// The code's name in the CUDA 13.0 headers, if it has one.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}
include!("generated/results.rs");

impl CUresult {
    /// Whether this reports a fault on the device. The context's work has ended then, and every
    /// later call in it fails in the same way.
    pub fn is_device_fault(self) -> bool {
        matches!(
            self,
            Self::CUDA_ERROR_ASSERT
                | Self::CUDA_ERROR_CONTAINED
                | Self::CUDA_ERROR_ECC_UNCORRECTABLE
                | Self::CUDA_ERROR_EXTERNAL_DEVICE
                | Self::CUDA_ERROR_HARDWARE_STACK_ERROR
                | Self::CUDA_ERROR_ILLEGAL_ADDRESS
                | Self::CUDA_ERROR_ILLEGAL_INSTRUCTION
                | Self::CUDA_ERROR_INVALID_ADDRESS_SPACE
                | Self::CUDA_ERROR_INVALID_PC
                | Self::CUDA_ERROR_LAUNCH_FAILED
                | Self::CUDA_ERROR_LAUNCH_TIMEOUT
                | Self::CUDA_ERROR_MISALIGNED_ADDRESS
                | Self::CUDA_ERROR_MPS_CLIENT_TERMINATED
                | Self::CUDA_ERROR_NVLINK_UNCORRECTABLE
                | Self::CUDA_ERROR_TENSOR_MEMORY_LEAK
        )
    }
}

impl fmt::Display for CUresult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name().unwrap_or("an unknown result code"), self.0)
    }
}
