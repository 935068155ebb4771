//! What the driver knows of another library's memory.
#![allow(unsafe_code)]

use std::ptr;

use cuda_sys::{CUcontext, CUdeviceptr, CUmemorytype, CUpointer_attribute as Attribute, Driver};

use crate::{
    base::error::{Error, ErrorKind, Result},
    context::Context,
};

const DEVICE: CUmemorytype = CUmemorytype::CU_MEMORYTYPE_DEVICE;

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
    /// Where the current context has the address that was asked about.
    on_device: CUdeviceptr,
}

impl Allocation {
    fn at(driver: &Driver, address: CUdeviceptr) -> Result<Self> {
        let (memory_type, context) = (CUmemorytype(0), ptr::null_mut());
        let mut it = Self {
            memory_type,
            is_managed: 0,
            ordinal: 0,
            context,
            pool: 0,
            start: 0,
            len: 0,
            on_device: 0,
        };
        let fields = [
            (Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut it.memory_type).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut it.is_managed).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut it.ordinal).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut it.context).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, (&raw mut it.pool).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut it.start).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut it.len).cast()),
            (Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (&raw mut it.on_device).cast()),
        ];
        let (mut attributes, mut places) =
            (fields.map(|field| field.0), fields.map(|field| field.1));
        let (count, attributes) = (fields.len() as u32, attributes.as_mut_ptr());
        // SAFETY: each place has its attribute's size, and the driver takes any address.
        unsafe { driver.cuPointerGetAttributes(count, attributes, places.as_mut_ptr(), address) }?;
        Ok(it)
    }

    fn is_of(&self, memory_type: CUmemorytype) -> bool {
        self.memory_type == memory_type && self.is_managed == 0
    }

    /// Refuses `len` bytes at `address`, which is in this, unless they are all memory of its type.
    fn expect_range(
        &self,
        driver: &Driver,
        address: CUdeviceptr,
        len: usize,
        is_adopted: bool,
    ) -> Result<()> {
        if is_adopted && self.start != address {
            return invalid("only the start of an allocation can be adopted; borrow it");
        }
        // Memory that grows in place spans several ranges. A copy of the driver's crosses none on
        // the host.
        let may_span = !is_adopted && self.is_of(DEVICE);
        let mut end = self.start + self.len as u64;
        while end.saturating_sub(address) < len as u64 {
            let next = Self::at(driver, end)?;
            if !may_span || !next.is_of(DEVICE) || next.start != end || next.len == 0 {
                return invalid(format!(
                    "the memory ends after {} bytes",
                    end.saturating_sub(address)
                ));
            }
            end += next.len as u64;
        }
        Ok(())
    }
}

fn invalid<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidArgument, cause))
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
    context.enter(|driver| {
        let first = Allocation::at(driver, address)?;
        if !first.is_of(DEVICE) {
            return invalid("it is host, managed, graph or freed memory, or none at all");
        }
        if usize::try_from(first.ordinal) != Ok(context.ordinal()) {
            let cause = format!("it is on device {}", first.ordinal);
            return Err(Error::new(ErrorKind::WrongContext, cause));
        }
        if !first.context.is_null() {
            context.expect_raw(first.context)?;
        }
        first.expect_range(driver, address, len, is_adopted).map(|()| first.pool != 0)
    })
}

/// Refuses what is not a range of pinned memory that the context's device has at the host's
/// address.
pub(super) fn check_pinned(
    context: &Context,
    address: CUdeviceptr,
    len: usize,
    is_adopted: bool,
) -> Result<()> {
    context.enter(|driver| {
        let first = Allocation::at(driver, address)?;
        if !first.is_of(CUmemorytype::CU_MEMORYTYPE_HOST) {
            return invalid("it is pageable, device, managed or freed memory; pin it first");
        }
        if first.on_device != address {
            let cause = "this device does not see the memory at the address that the host does";
            return Err(Error::new(ErrorKind::Unsupported, cause).advising("copy it instead"));
        }
        first.expect_range(driver, address, len, is_adopted)
    })
}
