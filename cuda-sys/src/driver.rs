//! Opens and initializes a driver.
#![allow(unsafe_code)]

use std::{
    error::Error as _,
    ffi::{CStr, OsStr, c_void},
    fmt, mem, ptr,
    sync::{Arc, OnceLock},
};

use libloading::Library;

use crate::{
    CUdriverProcAddress_flags, CUresult, Error, PFN_cuDriverGetVersion_v2020,
    PFN_cuGetProcAddress_v12000, Table, Version,
};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// An initialized driver of CUDA 12.4 or later, with at least one device.
///
/// Clones are cheap, and equal to each other. Every entry of the [`Table`] is a method.
#[derive(Clone)]
pub struct Driver(Arc<Inner>);

struct Inner {
    table: Table,
    version: Version,
    /// Owns whatever the table points into.
    _lookup: Box<dyn Send + Sync>,
}

impl Driver {
    /// The system's driver: `libcuda.so.1`, or `nvcuda.dll` on Windows. It is opened once in a
    /// process, and every call gives the same outcome.
    pub fn load() -> Result<Self, Error> {
        static SYSTEM: OnceLock<Result<Driver, Error>> = OnceLock::new();
        // SAFETY: the library of this name is NVIDIA's driver.
        SYSTEM.get_or_init(|| unsafe { Self::open(LIBRARY) }).clone()
    }

    /// Opens the driver at `path`. It stays loaded until the process ends, as it starts threads.
    ///
    /// # Safety
    /// If the library exists, it implements the CUDA driver API.
    pub unsafe fn open(path: impl AsRef<OsStr>) -> Result<Self, Error> {
        // SAFETY: the caller vouches for the library and so for its initializers.
        let library = unsafe { Library::new(path.as_ref()) }
            .map_err(|error| Error::NoDriver(error.source().unwrap_or(&error).to_string()))?;
        let library: &Library = Box::leak(Box::new(library));
        // SAFETY: this export has had this signature since it appeared, in CUDA 12.0.
        let get = unsafe { library.get::<PFN_cuGetProcAddress_v12000>(c"cuGetProcAddress_v2") };
        let get = get.ok().and_then(|symbol| *symbol);

        let lookup = move |name: &CStr, version: Version| {
            let mut address = ptr::null_mut();
            if let Some(get) = get {
                let flags = CUdriverProcAddress_flags::CU_GET_PROC_ADDRESS_LEGACY_STREAM.0.into();
                // SAFETY: the name is a C string, and the status is optional.
                let code = unsafe {
                    get(name.as_ptr(), &mut address, version.as_raw(), flags, ptr::null_mut())
                };
                if code != CUresult::CUDA_SUCCESS {
                    return ptr::null_mut();
                }
            } else if name == c"cuDriverGetVersion" {
                // A driver before 12.0 only has to say how old it is.
                // SAFETY: any export can be read as an address.
                address = unsafe { library.get(name) }.map_or(address, |symbol| *symbol);
            }
            address
        };
        // SAFETY: `cuGetProcAddress` gives the ABI of the version asked for, `cuDriverGetVersion`
        // has only one, and the library is never unloaded.
        unsafe { Self::from_lookup(lookup) }
    }

    /// Makes a driver from a look-up function, as a simulator or a tracer does. The function is
    /// asked for each entry by name and ABI version, up to the version that its `cuDriverGetVersion`
    /// gives, and is dropped with the driver's last clone.
    ///
    /// # Safety
    /// `lookup` returns null, or a function that has that ABI, behaves as NVIDIA's manual says and
    /// can be called from any thread for as long as `lookup` exists.
    pub unsafe fn from_lookup(
        lookup: impl Fn(&CStr, Version) -> *mut c_void + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let address = lookup(c"cuDriverGetVersion", Version::new(2, 2));
        // SAFETY: the caller promises null, which is `None`, or a function of this ABI.
        let get_version: PFN_cuDriverGetVersion_v2020 = unsafe { mem::transmute(address) };
        let Some(get_version) = get_version else {
            return Err(Error::NoDriver("the library has no cuDriverGetVersion".into()));
        };
        let mut version = 0;
        // SAFETY: `version` is a valid place for the result.
        let code = unsafe { get_version(&mut version) };
        if code != CUresult::CUDA_SUCCESS {
            return Err(Error::Call { function: "cuDriverGetVersion", code });
        }
        let version = Version::from_raw(version);
        if version < Version::OLDEST_SUPPORTED {
            return Err(Error::DriverTooOld(version));
        }

        // Asking for a later ABI is an error to the driver, and so to compute-sanitizer.
        let offered =
            |name: &CStr, abi| if abi <= version { lookup(name, abi) } else { ptr::null_mut() };
        // SAFETY: the caller's promise.
        let table = unsafe { Table::fill(&offered) };
        let driver = Self(Arc::new(Inner { table, version, _lookup: Box::new(lookup) }));
        let mut count = 0;
        // SAFETY: the flags must be zero, and `count` is a valid place for the result.
        match unsafe { driver.cuInit(0).and_then(|()| driver.cuDeviceGetCount(&mut count)) } {
            Ok(()) if count > 0 => Ok(driver),
            Err(error) if error.code() != Some(CUresult::CUDA_ERROR_NO_DEVICE) => Err(error),
            _ => Err(Error::NoDevice),
        }
    }

    /// The newest CUDA version that the driver supports.
    pub fn version(&self) -> Version {
        self.0.version
    }

    /// The function pointers themselves, valid while this driver exists.
    #[inline]
    pub fn table(&self) -> &Table {
        &self.0.table
    }
}

impl PartialEq for Driver {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Driver {}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Driver(CUDA {})", self.version())
    }
}
