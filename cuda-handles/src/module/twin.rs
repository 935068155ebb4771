//! The gated twins of a module's kernels, which `ptx/twin.rs` has written.
#![allow(unsafe_code)]

use std::{collections::HashMap, ffi::CString, ptr, sync::Mutex};

use cuda_sys::{CUfunc_st, CUfunction, CUfunction_attribute as Attribute, Driver};

use super::{Inner, Module, ParamInfo};
use crate::{
    base::{error::Result, sync::lock},
    ownership::{
        handle::{Boxed, Raw},
        owner::Owner,
    },
    ptx::GATED,
};

/// A kernel that does what another does, unless the word that its further parameter points to is zero. It lives as
/// long as its module.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Twin {
    raw: Raw<CUfunc_st>,
    /// Where that parameter lies. The others lie where they do in the original.
    pub gate_offset: usize,
    /// The most that a block can have. The twin may need more registers than the original.
    pub threads: u32,
    /// The dynamic shared memory that a block gets without asking.
    pub shared_bytes: u32,
}

impl Twin {
    /// The driver's handle.
    pub fn as_raw(&self) -> CUfunction {
        self.raw.0
    }
}

/// By the address of the original, for the kernels that have been taken from a module.
pub(super) type Twins = Mutex<HashMap<usize, Twin>>;

impl Module {
    /// A twin is found along with its original, so that the driver loads both at a time that the caller has chosen.
    ///
    /// # Safety
    /// The context is current, and `original` is this module's kernel with this name and these parameters.
    pub(super) unsafe fn find_twin(
        &self,
        driver: &Driver,
        original: CUfunction,
        name: &str,
        params: &[ParamInfo],
    ) -> Result<()> {
        if lock(&self.0.twins).contains_key(&original.addr()) {
            return Ok(());
        }
        let symbol = CString::new([name, GATED].concat()).expect("the original's name has no NUL");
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
            ParamInfo::until(driver, raw, |own| own.len() > params.len())?
        };
        // A longer list can lie elsewhere in the constant bank, which moves a parameter that has a large alignment.
        if let Some(&[gate]) = own.strip_prefix(params) {
            let [threads, shared_bytes] = limits.map(i32::unsigned_abs);
            let twin = Twin { raw: Raw(raw), gate_offset: gate.offset, threads, shared_bytes };
            lock(&self.0.twins).insert(original.addr(), twin);
        }
        Ok(())
    }

    /// If `owner` is that of the module of `kernel`, the twin of that.
    #[doc(hidden)]
    pub fn twin_of(owner: &Owner, kernel: CUfunction) -> Option<Twin> {
        let module = owner.value().downcast_ref::<Boxed<Inner>>()?;
        lock(&module.twins).get(&kernel.addr()).cloned()
    }
}
