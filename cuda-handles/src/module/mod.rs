//! Modules of GPU code.
#![allow(unsafe_code)]

mod declared;
mod function;
mod image;
mod names;
mod params;
mod twin;

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::OnceLock,
};

use cuda_sys::{
    CUdevice_attribute as Attribute, CUjit_option, CUmod_st, CUmodule, Driver, Version,
};

pub(crate) use self::names::instance_line;
use self::{
    declared::{Declarations, Loaded},
    twin::Twins,
};
pub use self::{
    function::Function,
    names::readable_name,
    params::ParamInfo,
    twin::{Twin, TwinId},
};
use crate::{
    base::{
        error::{Error, ErrorKind, Result, recoverably},
        this_thread,
    },
    context::{Context, Release, Size, ownership::Ownership},
    ownership::{
        handle::{Boxed, Closed, Handle, Raw, Resource},
        owner::Owner,
    },
    ptx::{self, GridWait, Outline, ParamKind},
};

const LOG_BYTES: usize = 16 << 10;

/// Twins double the compiler's work, so it gets this many threads for them. An older driver has no
/// such option.
const COMPILER_THREADS: usize = 8;
const FIRST_WITH_TWINS: Version = Version::new(13, 0);

/// What the driver is taken to hold for a module on each side, beyond the size of its image.
const OVERHEAD_BYTES: usize = 256 << 10;

/// Loaded GPU code.
///
/// The driver waits for the device's running work both to load a module and to unload one. So load
/// modules early. A dropped one is a [leftover](crate::flush#leftovers), and is unloaded when its
/// context is idle, trimmed or over its budget.
#[derive(Clone, Debug)]
pub struct Module(Handle<Inner>);

struct Inner {
    raw: Raw<CUmod_st>,
    /// The size of what it was loaded from, or 0 if that is unknown.
    image_bytes: usize,
    ownership: Ownership,
    context: Context,
    declared: Declarations,
    twins: Twins,
}

impl Inner {
    /// The module that `owner` holds, if it holds one.
    #[inline]
    fn held_by(owner: &Owner) -> Option<&Self> {
        owner.value().downcast_ref::<Boxed<Self>>().map(|boxed| &**boxed)
    }
}

impl Resource for Inner {
    const NAME: &'static str = "module";

    fn destroy(mut self) -> Result<()> {
        if self.ownership.is_ours { self.release(&self.context.clone()) } else { Ok(()) }
    }

    fn retire(self) {
        if self.ownership.is_ours {
            let bytes = self.image_bytes + OVERHEAD_BYTES;
            let estimate = Size { device: bytes, host: bytes };
            self.context.clone().put_off(self, estimate, Size::default());
        }
    }
}

impl Release for Inner {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn stalls_launches(&self) -> bool {
        false
    }

    fn release(&mut self, context: &Context) -> Result<()> {
        // SAFETY: functions and queued work hold the module, so none is left.
        context.destroy_child(|driver| unsafe { driver.cuModuleUnload(self.raw.0) })
    }
}

/// # Safety
/// `image` is PTX with a terminator, or a well-formed cubin or fatbin.
unsafe fn load(driver: &Driver, image: *const c_void, has_twins: bool) -> Result<Raw<CUmod_st>> {
    let mut log = vec![0u8; LOG_BYTES];
    let mut options = [
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        CUjit_option::CU_JIT_SPLIT_COMPILE,
    ];
    let number = ptr::without_provenance_mut;
    let mut values = [log.as_mut_ptr().cast(), number(LOG_BYTES - 1), number(COMPILER_THREADS)];
    let (mut raw, count) = (ptr::null_mut(), if has_twins { 3 } else { 2 });
    // SAFETY: the caller vouches for the image, both lists have at least `count` entries, and the
    // log is larger than the driver is told.
    let loaded = unsafe {
        driver.cuModuleLoadDataEx(&mut raw, image, count, options.as_mut_ptr(), values.as_mut_ptr())
    };
    loaded.map(|()| Raw(raw)).map_err(|error| {
        let error = Error::from(error).classified(ErrorKind::InvalidModule);
        match CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().trim() {
            "" => error,
            log => error.explained(format_args!("the JIT compiler says:\n{log}")),
        }
    })
}

/// Refuses what the driver would not read as PTX, and strips a byte-order mark and terminators.
fn text_of(ptx: &str) -> Result<&str> {
    let text = crate::ptx::trimmed(ptx);
    // The driver tells formats apart by their first bytes, and would trust a binary's header.
    let starts_as_text = text.bytes().take(4).all(|b| matches!(b, b'\t'..=b'\r' | b' '..=b'~'));
    if starts_as_text && !text.contains('\0') && text.contains(".version") {
        return Ok(text);
    }
    let cause = "the text is not PTX, which has a `.version` directive and no NUL";
    Err(Error::new(ErrorKind::InvalidModule, cause))
}

fn blame(error: Error) -> Error {
    error.reporting("load a module")
}

impl Context {
    /// Whether the device can start a kernel beside the one before it.
    #[doc(hidden)]
    pub fn overlaps_kernels(&self) -> Result<bool> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? >= 9)
    }
}

impl Module {
    /// Compiles and loads PTX as it is.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidModule`], with the JIT compiler's log.
    pub fn from_ptx(context: &Context, ptx: &str) -> Result<Self> {
        Self::load_ptx(context, ptx, Some(GridWait::NotAskedFor)).map_err(blame)
    }

    /// As [`from_ptx`](Self::from_ptx), and gives the kernels a wait for those before them and a
    /// [`Twin`] where it can.
    #[doc(hidden)]
    pub fn from_ptx_with_waits(context: &Context, ptx: &str) -> Result<Self> {
        let load = |can: bool| Self::load_ptx(context, ptx, (!can).then_some(GridWait::OldDevice));
        context.overlaps_kernels().and_then(load).map_err(blame)
    }

    /// `left_alone` says why the text is not to be rewritten, if it is not.
    fn load_ptx(context: &Context, ptx: &str, left_alone: Option<GridWait>) -> Result<Self> {
        let text = text_of(ptx)?;
        // SAFETY: both are text with the same start, which the driver parses up to the terminator
        // that `load` adds.
        let load = |text: &str, declared| unsafe { Self::load(context, text.as_bytes(), declared) };
        let Some(outline) = &Outline::of(text) else {
            return load(text, Declarations::unknown(GridWait::Unreadable));
        };
        let new = match left_alone.map_or_else(|| outline.with_waits(), Err) {
            Ok(rewritten) => rewritten,
            Err(why) => return load(text, Declarations::of_ptx(outline, Loaded::AsItIs(why))),
        };
        let can_have_twins = context.driver().version() >= FIRST_WITH_TWINS;
        let twins = can_have_twins.then(|| outline.twins()).flatten();
        // A kernel may have no room for more parameters.
        let with_twins = twins.map(|twins| (new.clone() + &twins, Loaded::WithTwins));
        for (new, loaded) in with_twins.into_iter().chain([(new, Loaded::WithWaits)]) {
            match recoverably(|| load(&new, Declarations::of_ptx(outline, loaded))) {
                Err(error) if error.kind() == ErrorKind::InvalidModule => {}
                outcome => return outcome,
            }
        }
        // If the text is at fault, the error is to be that of the text as it was given.
        load(text, Declarations::of_ptx(outline, Loaded::AsItIs(GridWait::Rejected)))
    }

    /// Loads a cubin or a fatbin. One that is cut short or in neither format is an error.
    ///
    /// # Safety
    /// The image's contents are as NVIDIA's tools wrote them: the driver trusts its offsets.
    pub unsafe fn from_binary(context: &Context, image: &[u8]) -> Result<Self> {
        image::check(image).map_err(|cause| blame(Error::new(ErrorKind::InvalidModule, cause)))?;
        // SAFETY: the caller vouches for the contents, and `check` for the length.
        unsafe { Self::load(context, image, Declarations::of_binary(image)) }.map_err(blame)
    }

    /// # Safety
    /// The image is text, or a well-formed cubin or fatbin.
    unsafe fn load(context: &Context, image: &[u8], declared: Declarations) -> Result<Self> {
        this_thread::may_block()?;
        context.keep_pace_with_leftovers()?;
        // Aligned for the binary formats, and terminated for text.
        let mut words = vec![0u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
        let ids = declared.kernels.values().filter_map(|kernel| kernel.twin);
        let count = ids.map(|id| usize::from(id.0) + 1).max().unwrap_or(0);
        let (twins, has_twins) = ((0..count).map(|_| OnceLock::new()).collect(), count > 0);
        let raw = context.reclaiming(|| {
            // SAFETY: the caller's promise.
            context
                .enter_relaxed(|driver| unsafe { load(driver, words.as_ptr().cast(), has_twins) })
        })?;
        let (image_bytes, ownership, context) = (image.len(), Ownership::MADE, context.clone());
        Ok(Self(Handle::new(Inner { raw, image_bytes, ownership, context, declared, twins })))
    }

    /// Another library's.
    fn foreign(context: &Context, raw: Raw<CUmod_st>, ownership: Ownership) -> Self {
        let (context, declared) = (context.clone(), Declarations::unknown(GridWait::MachineCode));
        let twins = Twins::default();
        Self(Handle::new(Inner { raw, image_bytes: 0, ownership, context, declared, twins }))
    }

    /// If `owner` is that of a module whose kernels may write variables of their own, a number for
    /// those.
    #[doc(hidden)]
    #[inline]
    pub fn globals_of(owner: &Owner) -> Option<usize> {
        let module = Inner::held_by(owner)?;
        module.declared.has_globals.then(|| module.raw.0.addr())
    }

    /// If `owner` is that of a module of PTX, the positions of the parameters that `kernel` never
    /// writes through.
    #[doc(hidden)]
    pub fn unwritten_params_of(owner: &Owner, kernel: &str) -> Vec<usize> {
        let module = Inner::held_by(owner);
        let text = module.and_then(|it| it.declared.kernels.get(kernel)?.text.as_ref());
        text.and_then(|text| ptx::unwritten_params(text)).unwrap_or_default()
    }

    /// As [`Function::param_kinds`], for a node, which has only its kernel's symbol and an owner of
    /// the module. It is empty if `owner` holds something else.
    #[doc(hidden)]
    pub fn param_kinds_of<'a>(owner: &'a Owner, kernel: &str) -> &'a [ParamKind] {
        Inner::held_by(owner).map_or(&[], |module| module.declared.param_kinds(kernel))
    }

    /// The context that the module belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Keeps the module and its kernels alive.
    #[inline]
    pub fn owner(&self) -> Owner {
        self.0.owner(0)
    }

    /// The driver's handle, valid while this one exists.
    pub fn as_raw(&self) -> CUmodule {
        self.0.raw.0
    }

    /// Unloads the module now if nothing else holds it, and reports the driver's error. This
    /// waits for the device.
    pub fn close(self) -> Result<Closed> {
        self.0.close()
    }
}
