//! Modules, functions and launches.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    sync::Arc,
};

use cuda_sys::*;

use super::{Out, record};
use crate::{
    call::Call,
    graph::Attributes,
    image,
    objects::{Failure, Function, INVALID_VALUE, Module, Outcome},
    ptx::Program,
};

pub(crate) unsafe fn cuModuleLoadDataEx(
    call: &mut Call<'_>,
    out: Out<CUmodule>,
    image: *const c_void,
    count: c_uint,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
) -> Outcome {
    // SAFETY: the image is well formed, both lists have `count` entries, and the log has the size
    // that they give.
    let kernels = unsafe {
        image::read(image.cast(), &call.shared.options).map_err(|(code, log)| {
            let value = |option| {
                let index = (0..count as usize).find(|&index| *options.add(index) == option)?;
                Some(values.add(index).read())
            };
            if let Some(buffer) = value(CUjit_option::CU_JIT_ERROR_LOG_BUFFER)
                && let Some(size) = value(CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
                && let Some(room) = size.addr().checked_sub(1)
            {
                let (buffer, len) = (buffer.cast::<u8>(), log.len().min(room));
                buffer.copy_from(log.as_ptr(), len);
                buffer.add(len).write(0);
            }
            Failure::Code(code)
        })
    }?;
    call.wait_for_device()?;
    let (device, module) =
        (call.device, Module { kernels, functions: Vec::new(), life: Arc::default() });
    out.set(call.state().modules.insert(device, module).handle())
}

pub(crate) fn cuModuleUnload(call: &mut Call<'_>, module: CUmodule) -> Outcome {
    call.wait_for_device()?;
    let state = call.state();
    let module = state.modules.remove(module)?;
    module.life.end();
    let program = module.kernels.values().find_map(|entry| entry.program.as_deref());
    program.into_iter().flat_map(Program::allocations).for_each(|it| _ = state.heap.free(it));
    module.functions.into_iter().try_for_each(|function| state.functions.remove(function).map(drop))
}

pub(crate) unsafe fn cuModuleGetFunction(
    call: &mut Call<'_>,
    out: Out<CUfunction>,
    module: CUmodule,
    name: *const c_char,
) -> Outcome {
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) };
    let state = call.state();
    let device = state.modules.device_of(module)?;
    let (module_id, module) = (module.into(), state.modules.get(module)?);
    let mut known = module.functions.iter();
    if let Some(id) =
        known.find(|&&id| state.functions.get(id).is_ok_and(|known| *known.name == *name))
    {
        return out.set(id.handle());
    }
    let entry = module.kernels.get(&*name.to_string_lossy());
    let entry = entry.ok_or(Failure::Code(CUresult::CUDA_ERROR_NOT_FOUND))?;
    let function = Function {
        name: name.into(),
        params: entry.params[..].into(),
        bounds: entry.bounds,
        program: entry.program.clone(),
        max_shared_bytes: record::DEFAULT_SHARED_BYTES,
        carve_out: -1,
        cluster_policy: 0,
        module: module.life.clone(),
        module_id,
    };
    let id = state.functions.insert(device, function);
    module.functions.push(id);
    out.set(id.handle())
}

pub(crate) fn cuFuncGetParamInfo(
    call: &mut Call<'_>,
    function: CUfunction,
    index: usize,
    offset: Out<usize>,
    size: Out<usize>,
) -> Outcome {
    let param = call.state().functions.get(function)?.params.get(index).ok_or(INVALID_VALUE)?;
    offset.set(param.start).and(size.set(param.len()))
}

pub(crate) fn cuFuncGetAttribute(
    call: &mut Call<'_>,
    out: Out<c_int>,
    attribute: CUfunction_attribute,
    function: CUfunction,
) -> Outcome {
    let function = call.state().functions.get(function)?;
    let [x, y, z] = function.bounds.cluster;
    let value = match attribute {
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => {
            function.bounds.max_threads
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
            function.max_shared_bytes
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES => 0,
        // It compiles nothing, and so lets the count grow with the parameters.
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_NUM_REGS => {
            16 + function.params.len().min(239) as u32
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH => x,
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT => y,
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => z,
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => {
            function.bounds.allows_large_clusters.into()
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {
            function.carve_out.cast_unsigned()
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => {
            function.cluster_policy.cast_unsigned()
        }
        _ => return Err(Failure::Misuse(format!("attribute {} is not simulated", attribute.0))),
    };
    out.set(value.cast_signed())
}

pub(crate) fn cuFuncSetAttribute(
    call: &mut Call<'_>,
    function: CUfunction,
    attribute: CUfunction_attribute,
    value: c_int,
) -> Outcome {
    let function = call.state().functions.get(function)?;
    match attribute {
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => {
            let bytes = u32::try_from(value).ok().filter(|&bytes| bytes <= crate::MAX_SHARED_BYTES);
            function.max_shared_bytes = bytes.ok_or(INVALID_VALUE)?;
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED => {
            function.bounds.allows_large_clusters = value != 0;
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => {
            function.carve_out = value
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE => {
            function.cluster_policy = value
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH => {
            function.bounds.cluster[0] = value.cast_unsigned()
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT => {
            function.bounds.cluster[1] = value.cast_unsigned()
        }
        CUfunction_attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH => {
            function.bounds.cluster[2] = value.cast_unsigned()
        }
        _ => return Err(Failure::Misuse(format!("attribute {} is not simulated", attribute.0))),
    }
    Ok(())
}

pub(crate) fn cuFuncGetModule(
    call: &mut Call<'_>,
    out: Out<CUmodule>,
    function: CUfunction,
) -> Outcome {
    out.set(call.state().functions.get(function)?.module_id.handle())
}

pub(crate) fn cuFuncGetName(
    call: &mut Call<'_>,
    out: Out<*const c_char>,
    function: CUfunction,
) -> Outcome {
    out.set(call.state().functions.get(function)?.name.as_ptr())
}

pub(crate) unsafe fn cuLaunchKernel(
    call: &mut Call<'_>,
    function: CUfunction,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared_bytes: c_uint,
    stream: CUstream,
    params: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Outcome {
    let shape = [[grid_x, grid_y, grid_z], [block_x, block_y, block_z]];
    // SAFETY: these are the arguments of `cuLaunchKernel`.
    let op = unsafe { record::kernel(call, function, shape, shared_bytes, params, extra) }?;
    record::check_launch(&op, Attributes::default())?;
    call.submit(stream, op, Attributes::default())
}

pub(crate) unsafe fn cuLaunchKernelEx(
    call: &mut Call<'_>,
    config: Option<&CUlaunchConfig>,
    function: CUfunction,
    params: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Outcome {
    let (c, mut attributes) = (config.ok_or(INVALID_VALUE)?, Attributes::default());
    for index in 0..c.numAttrs as usize {
        // SAFETY: the list has that many entries.
        let attribute = unsafe { &*c.attrs.add(index) };
        attributes = record::with_attribute(attributes, attribute.id, &attribute.value)?;
    }
    let shape = [[c.gridDimX, c.gridDimY, c.gridDimZ], [c.blockDimX, c.blockDimY, c.blockDimZ]];
    // SAFETY: these are as `cuLaunchKernel` takes them.
    let op = unsafe { record::kernel(call, function, shape, c.sharedMemBytes, params, extra) }?;
    record::check_launch(&op, attributes)?;
    let stream = call.resolve(c.hStream);
    call.submit(stream, op, attributes)
}
