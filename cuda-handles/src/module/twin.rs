//! The twins of a module's kernels, which `ptx/twin.rs` has written.
#![allow(unsafe_code)]

use std::{ffi::CString, ptr, sync::OnceLock};

use cuda_sys::{CUfunc_st, CUfunction, CUfunction_attribute as Attribute, Driver};

use super::{Inner, Module, ParamInfo};
use crate::{
    base::error::Result,
    ownership::{
        handle::{Boxed, Raw},
        owner::Owner,
    },
    ptx::TWIN,
};

/// A kernel that does what another does, and has two more parameters. It does nothing if the first points to a word that
/// is zero, and lets the next kernel start early if the second, a `u32`, is 1. It lives as long as its module.
#[doc(hidden)]
#[derive(Debug)]
pub struct Twin {
    raw: Raw<CUfunc_st>,
    original: Raw<CUfunc_st>,
    /// Where the first of those lies. The original's lie where they do there.
    pub gate_offset: usize,
    /// The most that a block can have. The twin may need more registers than the original.
    pub threads: u32,
    /// The dynamic shared memory that a block gets without asking.
    pub shared_bytes: u32,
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
}

/// By [`TwinId`], for the kernels that have been taken from a module.
pub(super) type Twins = Box<[OnceLock<Twin>]>;

impl Module {
    /// A twin is found along with its original, so that the driver loads both at a time that the caller has chosen.
    ///
    /// # Safety
    /// The context is current, and `original` is this module's kernel with this name and these parameters.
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
        let (mut raw, mut limits) = (ptr::null_mut(), [0; 2]);
        let attributes = [
            Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        ];
        // SAFETY: the caller's promise. The module is alive and so is the twin, and each place is valid.
        let own = unsafe {
            driver.cuModuleGetFunction(&mut raw, self.as_raw(), symbol.as_ptr())?;
            for (limit, attribute) in limits.iter_mut().zip(attributes) {
                driver.cuFuncGetAttribute(limit, attribute, raw)?;
            }
            ParamInfo::until(driver, raw, |own| own.len() == params.len() + 2)?
        };
        // A longer list can lie elsewhere in the constant bank, which moves a parameter that has a large alignment.
        if let Some(&[gate, _]) = own.strip_prefix(params) {
            let [threads, shared_bytes] = limits.map(i32::unsigned_abs);
            let (raw, original) = (Raw(raw), Raw(original));
            place.get_or_init(|| Twin {
                raw,
                original,
                gate_offset: gate.offset,
                threads,
                shared_bytes,
            });
        }
        Ok(())
    }

    /// If `owner` is that of the module of `kernel`, the twin of that.
    #[doc(hidden)]
    #[inline]
    pub fn twin_of(owner: &Owner, kernel: CUfunction, id: TwinId) -> Option<&Twin> {
        let module = owner.value().downcast_ref::<Boxed<Inner>>()?;
        module.twins.get(usize::from(id.0))?.get().filter(|twin| twin.original.0 == kernel)
    }
}
