//! A kernel of a module.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString},
    ptr,
    sync::Arc,
};

use cuda_sys::{CUfunc_st, CUfunction, CUfunction_attribute, Driver};

use super::{Module, ParamInfo, TwinId, declared::Declared};
use crate::{
    base::{
        custody::{Custody, expect_handle},
        error::{Error, ErrorKind, Result},
    },
    context::{Context, ownership::Ownership},
    ownership::handle::Raw,
    ptx::{GridWait, ParamKind},
};

/// A kernel. It holds its module.
#[derive(Clone, Debug)]
pub struct Function(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: Raw<CUfunc_st>,
    name: Box<str>,
    params: Vec<ParamInfo>,
    wait: GridWait,
    twin: Option<TwinId>,
    module: Module,
}

impl Module {
    /// The kernel of this name, which is its symbol, or in PTX or a cubin its C++ name, such as
    /// `blas::scale<float>`.
    pub fn function(&self, name: &str) -> Result<Function> {
        let find = |driver: &Driver| {
            let name = self.0.declared.symbol(name)?;
            let symbol = CString::new(name)
                .map_err(|_| Error::new(ErrorKind::InvalidArgument, "the name holds a NUL"))?;
            let mut raw = ptr::null_mut();
            // SAFETY: the module is alive, `raw` is a valid place and the name a C string.
            unsafe { driver.cuModuleGetFunction(&mut raw, self.as_raw(), symbol.as_ptr()) }
                .map_err(Error::from)
                .map_err(|error| match error.kind() {
                    ErrorKind::NotFound => self.0.declared.explain_miss(error, name),
                    _ => error,
                })?;
            let declared = self.0.declared.kernels.get(name);
            // SAFETY: the function lives as long as the module.
            let params = unsafe {
                match declared {
                    Some(declared) => {
                        ParamInfo::until(driver, raw, |params| params.len() == declared.params)
                    }
                    None => ParamInfo::of_unknown(driver, raw),
                }
            }?;
            let twin = declared.and_then(|declared| declared.twin);
            if let Some(id) = twin {
                // SAFETY: the context is current, and these are the name and the parameters of
                // `raw`.
                unsafe { self.find_twin(driver, (raw, id), name, &params) }?;
            }
            let wait = declared.map_or(self.0.declared.wait, |declared| declared.wait);
            Ok(Inner { raw: Raw(raw), name: name.into(), params, wait, twin, module: self.clone() })
        };
        let context = self.context();
        let inner = context
            .reclaiming(|| context.enter_relaxed(find))
            .map_err(|error| error.reporting(format_args!("find kernel `{name}`")))?;
        Ok(Function(Arc::new(inner)))
    }
}

impl Function {
    /// Another library's kernel. The custody is that of its module, which an adoption has unloaded.
    ///
    /// # Safety
    /// `raw` is a function of `context`. If it is borrowed, it lives as long as the owner. If it is
    /// adopted, nothing else unloads its module, or uses that once the result is gone.
    pub unsafe fn from_raw(
        context: &Context,
        raw: CUfunction,
        custody: Custody<impl Send + 'static>,
    ) -> Result<Self> {
        let ownership = Ownership::begin(custody, context);
        // SAFETY: the caller's promise, both places are valid, and the name is a C string.
        let inspect = |driver: &Driver| unsafe {
            let (mut module, mut name) = (ptr::null_mut(), ptr::null());
            expect_handle(raw)?;
            driver.cuFuncGetModule(&mut module, raw)?;
            driver.cuFuncGetName(&mut name, raw)?;
            let (name, params) =
                (CStr::from_ptr(name).to_string_lossy(), ParamInfo::of_unknown(driver, raw)?);
            let (module, wait) =
                (Module::foreign(context, Raw(module), ownership), GridWait::MachineCode);
            Ok(Self(Arc::new(Inner {
                raw: Raw(raw),
                name: name.into(),
                params,
                wait,
                twin: None,
                module,
            })))
        };
        context.enter_relaxed(inspect).map_err(|error| error.reporting("take a raw kernel"))
    }

    /// The kernel's symbol, which is mangled unless it is declared `extern "C"`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The kernel's parameters, in order.
    pub fn params(&self) -> &[ParamInfo] {
        &self.0.params
    }

    /// The one shape of block that it was compiled for, if its PTX or cubin says so.
    #[doc(hidden)]
    pub fn required_block(&self) -> Option<[u32; 3]> {
        self.declared()?.block
    }

    /// The kind of each parameter if the kernel has PTX, and otherwise nothing.
    #[doc(hidden)]
    pub fn param_kinds(&self) -> &[ParamKind] {
        self.module().0.declared.param_kinds(self.name())
    }

    /// The C++ type of each parameter, such as `const double*`, if its mangled name has them.
    #[doc(hidden)]
    pub fn param_types(&self) -> Option<Vec<String>> {
        super::names::param_types(self.name())
    }

    /// Whether its PTX certainly has a store through the pointer at this offset within this
    /// parameter.
    #[doc(hidden)]
    pub fn writes_through(&self, param: usize, offset: usize) -> bool {
        self.declared().is_some_and(|declared| declared.writes_through((param, offset)))
    }

    fn declared(&self) -> Option<&Declared> {
        self.module().0.declared.kernels.get(self.name())
    }

    /// Whether it waits on the device for the kernels before it.
    #[doc(hidden)]
    #[inline]
    pub fn grid_wait(&self) -> GridWait {
        self.0.wait
    }

    /// For [`Module::twin_of`].
    #[doc(hidden)]
    #[inline]
    pub fn twin_id(&self) -> Option<TwinId> {
        self.0.twin
    }

    /// The same kernel, taken to wait before it touches memory. Nothing in this crate relies on
    /// that.
    #[doc(hidden)]
    #[must_use]
    pub fn waiting_first(&self) -> Self {
        let (raw, wait) = (Raw(self.as_raw()), GridWait::First);
        let (name, params, module) =
            (self.name().into(), self.params().into(), self.module().clone());
        Self(Arc::new(Inner { raw, name, params, wait, twin: self.0.twin, module }))
    }

    /// One of the kernel's attributes.
    pub fn attribute(&self, attribute: CUfunction_attribute) -> Result<i32> {
        self.module().context().enter(|driver| {
            let mut value = 0;
            // SAFETY: the function is alive, and the driver checks the attribute.
            unsafe { driver.cuFuncGetAttribute(&mut value, attribute, self.as_raw()) }?;
            Ok(value)
        })
    }

    /// The module, whose [`owner`](Module::owner) keeps the kernel alive.
    #[inline]
    pub fn module(&self) -> &Module {
        &self.0.module
    }

    /// The driver's handle, valid while the module exists.
    #[inline]
    pub fn as_raw(&self) -> CUfunction {
        self.0.raw.0
    }
}
