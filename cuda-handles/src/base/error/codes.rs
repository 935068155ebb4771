//! What each of the driver's result codes means to a caller: its kind, its likely cause, and what
//! to do.
//!
//! The advice is the error's remedy, so a layer that knows the cause replaces it.

use cuda_sys::CUresult;

use super::ErrorKind;

macro_rules! codes {
    ($($kind:ident { $($($name:ident)|+ $(=> $advice:literal)?,)* })*) => {
        fn look_up(code: CUresult) -> (ErrorKind, Option<&'static str>) {
            match code {
                $($($(CUresult::$name)|+ => (ErrorKind::$kind, None$(.or(Some($advice)))?),)*)*
                _ => (ErrorKind::Driver, None),
            }
        }
    };
}

codes! {
    Unavailable {
        CUDA_ERROR_NOT_INITIALIZED => "the driver could not start, or this is a forked child of a \
            process that had started it; check `nvidia-smi`, and spawn children instead of forking",
        CUDA_ERROR_DEINITIALIZED => "the process is exiting; finish GPU work before `main` returns",
        CUDA_ERROR_STUB_LIBRARY => "the toolkit's stub was loaded in place of the driver; take its \
            `stubs` folder off the library path",
        CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER => "update the driver",
        CUDA_ERROR_DEVICE_UNAVAILABLE | CUDA_ERROR_CONTEXT_ALREADY_IN_USE => "the device is \
            probably in an exclusive or prohibited compute mode; see `nvidia-smi -q -d COMPUTE`, and \
            end the process that has it",
        CUDA_ERROR_NO_DEVICE => "check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
        CUDA_ERROR_DEVICE_NOT_LICENSED => "the virtual GPU has no licence; see `nvidia-smi -q`, and \
            check the licence server",
        CUDA_ERROR_JIT_COMPILER_NOT_FOUND => "the driver's PTX compiler is missing; install \
            libnvidia-ptxjitcompiler, or mount it in the container",
        CUDA_ERROR_JIT_COMPILATION_DISABLED => "compiling PTX is turned off; unset \
            CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT",
        CUDA_ERROR_SYSTEM_NOT_READY => "a service of the driver is not running; on a machine with \
            NVSwitch, start nvidia-fabricmanager",
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => "the driver's library and its kernel module have \
            different versions; reboot if the driver was updated, or else take the other libcuda, \
            such as a container's `compat` one, off the library path",
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => "this GPU cannot use the forward-compatible \
            libcuda; take the `compat` folder off the library path, or update the driver",
        CUDA_ERROR_MPS_CONNECTION_FAILED | CUDA_ERROR_MPS_RPC_FAILURE => "the MPS server cannot be \
            reached; check that it runs, its log, and CUDA_MPS_PIPE_DIRECTORY",
        CUDA_ERROR_MPS_SERVER_NOT_READY => "the MPS server is recovering from a fault; start the \
            process again when it has",
        CUDA_ERROR_MPS_MAX_CLIENTS_REACHED => "the MPS server has no room for another client; end one",
        CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED => "the MPS server has no connections left; end a \
            client, or lower CUDA_DEVICE_MAX_CONNECTIONS",
    }
    InvalidArgument {
        CUDA_ERROR_INVALID_DEVICE => "no visible device has that number; check CUDA_VISIBLE_DEVICES",
        CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES => "a block needs more registers than the device has, \
            or the arguments are longer than the parameters; use fewer threads in a block, or check \
            the arguments",
        CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE => "a cooperative kernel's blocks must all fit on \
            the device at once; use fewer blocks, threads or bytes of shared memory",
        CUDA_ERROR_INVALID_CLUSTER_SIZE => "the cluster is larger than the device or the kernel's \
            launch bounds allow, or the kernel needs clusters and has none; set another size",
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => "some of the memory is pinned already; borrow \
            it as pinned memory instead of pinning it again",
        CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED => "the memory is not registered, or another library \
            has unregistered it; leave that to one owner",
        CUDA_ERROR_LAUNCH_INCOMPATIBLE_TEXTURING
            | CUDA_ERROR_INVALID_RESOURCE_TYPE
            | CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION,
    }
    Unsupported {
        CUDA_ERROR_NOT_SUPPORTED => "the device, its mode (such as vGPU, MIG or MPS) or the driver \
            lacks this, or does not allow it for such a graph",
        CUDA_ERROR_PEER_ACCESS_UNSUPPORTED | CUDA_ERROR_TOO_MANY_PEERS => "these devices cannot \
            reach each other's memory; copy through the host",
        CUDA_ERROR_CDP_NOT_SUPPORTED => "kernels cannot launch kernels in this mode, such as under \
            MPS; run without it",
        CUDA_ERROR_LOSSY_QUERY => "the object uses something that this call cannot describe, such \
            as edges with data; use the newer form of the call",
        CUDA_ERROR_UNSUPPORTED_LIMIT | CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY,
    }
    InvalidModule {
        CUDA_ERROR_INVALID_IMAGE | CUDA_ERROR_INVALID_SOURCE => "the image is damaged, or from a \
            toolkit that is newer than the driver; build it again, or update the driver",
        CUDA_ERROR_NO_BINARY_FOR_GPU => "it was built for another GPU architecture; build it for \
            this one, or include PTX",
        CUDA_ERROR_INVALID_PTX => "correct the PTX, and check that its `.target` is no newer than \
            the GPU",
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION => "the PTX is from a toolkit that is newer than the \
            driver; update the driver, use an older toolkit, or load a cubin",
        CUDA_ERROR_UNSUPPORTED_DEVSIDE_SYNC => "a kernel calls cudaDeviceSynchronize, which this \
            GPU lacks; remove the call",
        CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND | CUDA_ERROR_SHARED_OBJECT_INIT_FAILED => "the \
            code needs something that it does not contain; link it with its device libraries",
        CUDA_ERROR_CDP_VERSION_MISMATCH => "it mixes two versions of dynamic parallelism; build all \
            of it with one",
    }
    NotFound {
        CUDA_ERROR_NOT_FOUND,
    }
    OutOfMemory {
        CUDA_ERROR_OUT_OF_MEMORY,
    }
    UpdateRefused {
        CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE => "instantiate the graph again",
    }
    Capturing {
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED => "a capture does not allow this call, as it allows \
            no wait, synchronous copy or allocation, or capture of the default stream; make such calls \
            before it, warm other libraries up first, and capture a stream of your own",
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => "the default stream was used while a blocking stream \
            is captured; give the work the capturing stream, or capture a non-blocking one",
        CUDA_ERROR_CAPTURED_EVENT => "the event was last recorded in a capture, where it only \
            orders nodes; record it again outside",
    }
    CaptureFailed {
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => "an earlier call broke the capture, so look for \
            the first error; move waits and allocations out of the capture, give other libraries \
            the capturing stream, and turn off cudarc's event tracking",
        CUDA_ERROR_STREAM_CAPTURE_ISOLATION => "the capture waited for an event from outside it, \
            as cudarc does while it tracks events; call its `disable_event_tracking` before \
            allocating, or wait before the capture begins",
        CUDA_ERROR_STREAM_CAPTURE_UNJOINED => "have the first stream wait for each fork before the \
            capture ends",
        CUDA_ERROR_STREAM_CAPTURE_MERGE => "one capture waited for an event of another; fork both \
            streams from one capture",
        CUDA_ERROR_STREAM_CAPTURE_UNMATCHED => "the capture began on another stream; end it there",
    }
    WrongThread {
        CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD => "the capture began on another thread; end it \
            there, or begin it in relaxed mode",
    }
    DeviceFault {
        CUDA_ERROR_ILLEGAL_ADDRESS
            | CUDA_ERROR_MISALIGNED_ADDRESS
            | CUDA_ERROR_INVALID_ADDRESS_SPACE => "a kernel, perhaps of an earlier call, used a bad \
            address; restart the process, with CUDA_GRAPH_CHECK=faults to have a replay name the step, \
            or under compute-sanitizer",
        CUDA_ERROR_LAUNCH_FAILED | CUDA_ERROR_ILLEGAL_INSTRUCTION | CUDA_ERROR_INVALID_PC => "a \
            kernel, perhaps of an earlier call, trapped or ran what it cannot; restart the process, \
            with CUDA_GRAPH_CHECK=faults to have a replay name the step, or under compute-sanitizer",
        CUDA_ERROR_ASSERT => "a kernel's assertion failed, and standard error says which; restart \
            the process, with CUDA_GRAPH_CHECK=faults to have a replay name the step",
        CUDA_ERROR_HARDWARE_STACK_ERROR => "a kernel overran or damaged its stack; restart the \
            process, and recurse less or raise CU_LIMIT_STACK_SIZE; with CUDA_GRAPH_CHECK=faults a \
            replay names the step",
        CUDA_ERROR_LAUNCH_TIMEOUT => "a kernel ran for longer than a GPU with a display allows; \
            restart the process, and split the work",
        CUDA_ERROR_TENSOR_MEMORY_LEAK => "a kernel ended without freeing its tensor memory; restart \
            the process, and have the kernel free it",
        CUDA_ERROR_ECC_UNCORRECTABLE | CUDA_ERROR_NVLINK_UNCORRECTABLE | CUDA_ERROR_CONTAINED => "the \
            hardware failed, or a kernel misused another GPU's memory; restart the process, and look \
            for Xid errors in the system's log",
        CUDA_ERROR_MPS_CLIENT_TERMINATED => "the MPS server has ended this client's work; restart \
            the process",
        CUDA_ERROR_EXTERNAL_DEVICE => "a device that the GPU waited for has failed; restart the \
            process",
    }
    File {
        CUDA_ERROR_FILE_NOT_FOUND,
    }
    Driver {
        CUDA_ERROR_OPERATING_SYSTEM => "a system call of the driver failed; check the limits on locked \
            memory and open files, and what a sandbox allows",
        CUDA_ERROR_INVALID_HANDLE => "a raw handle was destroyed, or is of another context; keep \
            what was borrowed alive through its owner",
        CUDA_ERROR_INVALID_CONTEXT | CUDA_ERROR_CONTEXT_IS_DESTROYED => "the context is not \
            current, or another library has destroyed or reset it; do not reset a device that is in use",
        CUDA_ERROR_ILLEGAL_STATE => "the object is not in a state for this, as when another library \
            has begun or ended a capture on the stream",
        CUDA_ERROR_FUNCTION_NOT_LOADED => "the kernel is loaded lazily; call cuFuncLoad first",
    }
}

/// The kind of a failure of `function`, and advice if there is any to give.
pub(super) fn explain(function: &str, code: CUresult) -> (ErrorKind, Option<&'static str>) {
    let (kind, advice) = look_up(code);
    match (function, code) {
        ("cuInit", _) if matches!(kind, ErrorKind::Driver | ErrorKind::Unsupported) => {
            let advice = "the driver could not start; check `nvidia-smi`, that the nvidia_uvm module \
                is loaded, and that this process may open the devices";
            (ErrorKind::Unavailable, Some(advice))
        }
        // Of what the driver checks at a launch, it gives no way to ask for this beforehand.
        ("cuLaunchKernel" | "cuLaunchKernelEx", CUresult::CUDA_ERROR_INVALID_VALUE) => {
            let advice = "the kernel may have been compiled for one shape of block; give \
                it the threads that its `.reqntid` names";
            (ErrorKind::InvalidArgument, Some(advice))
        }
        // It says this of an event that was never recorded.
        ("cuEventElapsedTime", CUresult::CUDA_ERROR_INVALID_HANDLE) => (kind, None),
        _ => (kind, advice),
    }
}

/// Advice for another library's error, such as cudarc's, whose text names a result code.
pub(super) fn advice_for_text(text: &str) -> Option<&'static str> {
    let named = &text[text.find("CUDA_ERROR_")?..];
    let name = named.split(|c: char| !c.is_ascii_uppercase() && c != '_').next();
    let mut codes = (1..CUresult::CUDA_ERROR_UNKNOWN.0).map(CUresult);
    look_up(codes.find(|code| code.name() == name)?).1
}
