//! The twins of a module's kernels, which `ptx/twin.rs` has written.
#![allow(unsafe_code)]

use std::{ffi::CString, ptr, sync::OnceLock};

use cuda_sys::{CUfunc_st, CUfunction, CUfunction_attribute as Attribute, Driver};

use super::{Inner, Module, ParamInfo};
use crate::{
    base::error::Result,
    ownership::{handle::Raw, owner::Owner},
    ptx::TWIN,
};

/// What a user can set through a kernel's raw handle, and its launches then follow.
const SETTINGS: [Attribute; 6] = [
    Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
    Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
    Attribute::CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
    Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
    Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
    Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
];

/// A kernel that does what another does, and has two more parameters. It does nothing if the first
/// points to a word that is zero, and lets the next kernel start early if the second, a `u32`,
/// is 1. As many of its blocks fit on the device as of the other's, so blocks that wait for each
/// other still can. It lives as long as its module.
#[doc(hidden)]
#[derive(Debug)]
pub struct Twin {
    raw: Raw<CUfunc_st>,
    original: Raw<CUfunc_st>,
    /// Where the first of those lies. The original's lie where they do there.
    pub gate_offset: usize,
    /// The dynamic shared memory that a block gets without asking.
    pub shared_bytes: u32,
    has_settings: OnceLock<()>,
}

/// The place of a kernel in its module's text.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TwinId(pub(super) u16);

impl Twin {
    /// The driver's handle.
    #[inline]
    pub fn as_raw(&self) -> CUfunction {
        self.raw.0
    }

    /// Whether [`take_settings`](Self::take_settings) has succeeded.
    #[inline]
    pub fn has_settings(&self) -> bool {
        self.has_settings.get().is_some()
    }

    /// Gives it the original's carve-out and clusters. That waits for its first use, since users
    /// set those after the lookup.
    ///
    /// # Safety
    /// Its module's context is current.
    pub unsafe fn take_settings(&self, driver: &Driver) -> Result<()> {
        for setting in SETTINGS {
            let (mut own, mut wanted) = (0, 0);
            // SAFETY: the caller's promise, both functions live as long as `self`, and both places
            // are valid.
            unsafe {
                // In this order, it never takes back the large clusters that another thread has
                // just allowed both.
                driver.cuFuncGetAttribute(&mut own, setting, self.raw.0)?;
                driver.cuFuncGetAttribute(&mut wanted, setting, self.original.0)?;
                if own != wanted {
                    driver.cuFuncSetAttribute(self.raw.0, setting, wanted)?;
                }
            }
        }
        self.has_settings.get_or_init(|| ());
        Ok(())
    }
}

/// By [`TwinId`], for the kernels that have been taken from a module.
pub(super) type Twins = Box<[OnceLock<Twin>]>;

/// What a thread with this many registers takes of a multiprocessor. It gets them by eights, and
/// has room for 32 however full that is.
fn register_share(registers: u32) -> u32 {
    registers.next_multiple_of(8).max(32)
}

impl Module {
    /// A twin is found along with its original, so that the driver loads both at a time that the
    /// caller has chosen.
    ///
    /// # Safety
    /// The context is current, and `original` is this module's kernel with this name and these
    /// parameters.
    pub(super) unsafe fn find_twin(
        &self,
        driver: &Driver,
        (original, id): (CUfunction, TwinId),
        name: &str,
        params: &[ParamInfo],
    ) -> Result<()> {
        let place = &self.0.twins[usize::from(id.0)];
        if place.get().is_some() {
            return Ok(());
        }
        let symbol = CString::new([name, TWIN].concat()).expect("the original's name has no NUL");
        let mut raw = ptr::null_mut();
        // SAFETY: the caller's promise, the module is alive, and `raw` is a valid place.
        unsafe { driver.cuModuleGetFunction(&mut raw, self.as_raw(), symbol.as_ptr()) }?;
        // SAFETY: the twin lives as long as the module.
        let own = unsafe { ParamInfo::until(driver, raw, |own| own.len() == params.len() + 2) }?;
        let get = |function, attribute| -> Result<u32> {
            let mut value = 0;
            // SAFETY: both functions are alive, and `value` is a valid place.
            unsafe { driver.cuFuncGetAttribute(&mut value, attribute, function) }?;
            Ok(value.unsigned_abs())
        };
        let registers = |it| get(it, Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS).map(register_share);
        // A longer list can lie elsewhere in the constant bank, which moves a parameter that has a
        // large alignment.
        if let Some(&[gate, _]) = own.strip_prefix(params)
            && registers(raw)? <= registers(original)?
        {
            let shared_bytes =
                get(raw, Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
            place.get_or_init(|| Twin {
                raw: Raw(raw),
                original: Raw(original),
                gate_offset: gate.offset,
                shared_bytes,
                has_settings: OnceLock::new(),
            });
        }
        Ok(())
    }

    /// If `owner` is that of the module of `kernel`, the twin of that.
    #[doc(hidden)]
    #[inline]
    pub fn twin_of(owner: &Owner, kernel: CUfunction, id: TwinId) -> Option<&Twin> {
        let module = Inner::held_by(owner)?;
        module.twins.get(usize::from(id.0))?.get().filter(|twin| twin.original.0 == kernel)
    }
}
