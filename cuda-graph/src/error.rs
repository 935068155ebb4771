//! The error that most checks give.

use cuda_handles::{Error, ErrorKind};

pub(crate) fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, cause)
}
