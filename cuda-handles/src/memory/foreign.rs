//! What the driver knows of another library's device memory.
#![allow(unsafe_code)]

use std::ptr;

use cuda_sys::{CUcontext, CUdeviceptr, CUmemorytype, CUpointer_attribute as Attribute, Driver};

use crate::{
    base::error::{Error, ErrorKind, Result},
    context::Context,
};

/// All zeros for an address that the driver does not know.
struct Allocation {
    memory_type: CUmemorytype,
    is_managed: u32,
    ordinal: i32,
    /// Null for memory that all of a device's contexts share.
    context: CUcontext,
    pool: usize,
    start: CUdeviceptr,
    len: usize,
}

impl Allocation {
    fn at(driver: &Driver, address: CUdeviceptr) -> Result<Self> {
        let (memory_type, context) = (CUmemorytype(0), ptr::null_mut());
        let mut it =
            Self { memory_type, is_managed: 0, ordinal: 0, context, pool: 0, start: 0, len: 0 };
        let fields = [
            (Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut it.memory_type).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut it.is_managed).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut it.ordinal).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut it.context).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, (&raw mut it.pool).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut it.start).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut it.len).cast()),
        ];
        let (mut attributes, mut places) =
            (fields.map(|field| field.0), fields.map(|field| field.1));
        let (count, attributes) = (fields.len() as u32, attributes.as_mut_ptr());
        // SAFETY: each place has its attribute's size, and the driver takes any address.
        unsafe { driver.cuPointerGetAttributes(count, attributes, places.as_mut_ptr(), address) }?;
        Ok(it)
    }

    fn is_device_memory(&self) -> bool {
        self.memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE && self.is_managed == 0
    }
}

/// Refuses what is not a range of the context's device memory, and returns whether it is pooled.
pub(super) fn check(
    context: &Context,
    address: CUdeviceptr,
    len: usize,
    is_adopted: bool,
) -> Result<bool> {
    if len == 0 && !is_adopted {
        return Ok(true);
    }
    let invalid = |cause: String| Err(Error::new(ErrorKind::InvalidArgument, cause));
    context.enter(|driver| {
        let first = Allocation::at(driver, address)?;
        if !first.is_device_memory() {
            return invalid("it is host, managed, graph or freed memory, or none at all".into());
        }
        if usize::try_from(first.ordinal) != Ok(context.ordinal()) {
            let cause = format!("it is on device {}", first.ordinal);
            return Err(Error::new(ErrorKind::WrongContext, cause));
        }
        if !first.context.is_null() {
            context.expect_raw(first.context)?;
        }
        if is_adopted && first.start != address {
            return invalid("only the start of an allocation can be adopted; borrow it".into());
        }
        // Memory that grows in place spans several ranges.
        let mut end = first.start + first.len as u64;
        while end - address < len as u64 {
            let next = Allocation::at(driver, end)?;
            if is_adopted || !next.is_device_memory() || next.start != end || next.len == 0 {
                return invalid(format!("the memory ends after {} bytes", end - address));
            }
            end += next.len as u64;
        }
        Ok(first.pool != 0)
    })
}
