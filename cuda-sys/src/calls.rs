//! A method for each entry of the table: the one place where a result code becomes an error.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

use std::ffi::*;

use crate::{Driver, Error, Version, types::*};

/// Being cold, this keeps each caller's code for a failure out of the way of that for a success.
#[cold]
fn failed(function: &'static str, code: CUresult) -> Error {
    Error::Call { function, code }
}

macro_rules! entries {
    ($($entry:ident = $function:ident @ $version:literal as $typedef:ident($($arg:ident: $type:ty),*);)*) => {
        impl Driver {
            $(
                #[doc = concat!("Calls `", stringify!($function), "` at ABI version ", $version, ".")]
                ///
                /// # Safety
                /// The arguments and the state of the driver must be as NVIDIA's manual requires.
                #[inline]
                pub unsafe fn $entry(&self, $($arg: $type),*) -> Result<(), Error> {
                    let function = stringify!($function);
                    let Some(entry) = self.table().$entry else {
                        let version = Version::from_raw($version);
                        return Err(Error::MissingSymbol { function, version });
                    };
                    // SAFETY: the caller upholds the function's contract.
                    match unsafe { entry($($arg),*) } {
                        CUresult::CUDA_SUCCESS => Ok(()),
                        code => Err(failed(function, code)),
                    }
                }
            )*
        }
    };
}
include!("generated/table.rs");
