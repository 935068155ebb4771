//! The function table, and the one place where a result code becomes an error.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

use std::{ffi::*, mem};

use crate::{Driver, Error, Version, types::*};

macro_rules! entries {
    ($($entry:ident = $function:ident @ $version:literal as $typedef:ident($($arg:ident: $type:ty),*);)*) => {
        /// The driver's function pointers. An entry is `None` where the driver lacks it.
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct Table {
            $(
                #[doc = concat!("`", stringify!($function), "` at ABI version ", $version, ".")]
                pub $entry: $typedef,
            )*
        }

        impl Table {
            /// # Safety
            /// As for [`Driver::from_lookup`].
            pub(crate) unsafe fn fill(lookup: &dyn Fn(&CStr, Version) -> *mut c_void) -> Self {
                let find = |name: &str, version| match CStr::from_bytes_until_nul(name.as_bytes()) {
                    Ok(name) => lookup(name, Version::from_raw(version)),
                    Err(_) => std::ptr::null_mut(),
                };
                Self {
                    $($entry: {
                        let address = find(concat!(stringify!($function), "\0"), $version);
                        // SAFETY: the caller promises null, which is `None`, or a function of the
                        // ABI that this typedef describes.
                        unsafe { mem::transmute::<*mut c_void, $typedef>(address) }
                    },)*
                }
            }

            /// The names of the entries that the driver lacks.
            pub fn missing(&self) -> Vec<&'static str> {
                let entries = [$((stringify!($entry), self.$entry.is_none())),*];
                entries.into_iter().filter_map(|(name, absent)| absent.then_some(name)).collect()
            }
        }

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
                        code => Err(Error::Call { function, code }),
                    }
                }
            )*
        }
    };
}
include!("generated/table.rs");
