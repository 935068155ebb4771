//! Kernel bodies: closures, CUDA source compiled for the host, or the kernel's own PTX.

use std::{
    cell::Cell,
    ffi::c_void,
    fmt,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

use bytemuck::Pod;
use cuda_sys::CUresult;

use crate::{
    conditional,
    image::Bounds,
    memory::{Allocation, Miss, Span},
    ptx,
    races::{Actor, Mode},
};

/// What `CUDA_SIM_KERNEL` in `include/cuda_sim.h` defines. It takes the grid's and a block's
/// dimensions and the address of each argument, and returns false if the kernel trapped.
pub type CompiledKernel = unsafe extern "C" fn(*const [[u32; 3]; 2], *const *const c_void) -> bool;

/// Gives a [`Sim`](crate::Sim) bodies for the named kernels, from their CUDA source compiled for the
/// host: `unsafe { define_compiled!(sim, scale, reduce) }`.
///
/// In a C++ file, include `cuda_sim.h` and then the `.cu` file, and name each kernel in a
/// `CUDA_SIM_KERNEL`. Compile and link that file in a build script. The header's folder is
/// `DEP_CUDA_SIM_INCLUDE` there, if the crate has `cuda-sim` among its `[dependencies]`.
///
/// # Limits
///
/// Compiled source is fast, but runs its threads one after another, and so has no barriers or shared
/// memory. Its reads are not checked. A write is [reported](crate::Sim::violations) if it changes one
/// of the 64 bytes on either side of an allocation that an argument points into.
///
/// # Safety
/// As for [`define_compiled_kernel`](crate::Sim::define_compiled_kernel).
#[macro_export]
macro_rules! define_compiled {
    ($sim:expr, $($name:ident),+ $(,)?) => {{
        $({
            unsafe extern "C" {
                #[link_name = concat!(stringify!($name), "_on_host")]
                fn body(shape: *const [[u32; 3]; 2], args: *const *const ::std::ffi::c_void) -> bool;
            }
            $sim.define_compiled_kernel(stringify!($name), body);
        })+
    }};
}

#[derive(Clone)]
pub(crate) enum Body {
    Closure(Arc<dyn Fn(&KernelCall<'_>) + Send + Sync>),
    Compiled(CompiledKernel),
    Ptx(Arc<ptx::Kernel>),
}

pub(crate) struct Launch {
    pub(crate) name: Arc<str>,
    /// If so, it is the library's twin of the kernel of that name, and its last argument but one can point to a gate.
    pub(crate) is_twin: bool,
    /// A node can lack one as long as it does not run.
    pub(crate) body: Option<Body>,
    pub(crate) bounds: Bounds,
    /// The grid in blocks, and a block in threads.
    pub(crate) shape: [[u32; 3]; 2],
    pub(crate) shared_bytes: u32,
    pub(crate) params: Arc<[Range<usize>]>,
    pub(crate) args: Vec<u8>,
}

/// Which blocks of a launch can wait for each other.
#[derive(Clone, Copy)]
pub(crate) struct Teams {
    /// In blocks: ones if there are no clusters.
    pub(crate) cluster: [u32; 3],
    pub(crate) is_cooperative: bool,
}

/// Why a kernel did not run to its end.
pub(crate) enum Abort {
    Trap,
    /// The device faults with an illegal address.
    Misuse(String),
    /// A misuse with a code of its own.
    Fault(CUresult, String),
}

/// Finds the bytes that a kernel is about to access.
pub(crate) type Find<'a> = &'a dyn Fn(&Actor, Mode, u64, usize) -> Result<Span, Miss>;

impl Launch {
    pub(crate) fn body(&self) -> Result<&Body, String> {
        let missing =
            || format!("kernel `{}` has no body; give it one with `define_kernel`", self.name);
        self.body.as_ref().ok_or_else(missing)
    }

    /// `pointees` are the allocations that its arguments point into.
    pub(crate) fn run(
        &self,
        teams: Teams,
        pointees: &[Arc<Allocation>],
        find: Find<'_>,
    ) -> Result<(), Abort> {
        let outcome = self.run_body(teams, pointees, find);
        conditional::take_stray().map_or(outcome, |handle| {
            let name = &self.name;
            Err(Abort::Misuse(format!(
                "kernel `{name}` sets handle {handle}, which its launch lacks"
            )))
        })
    }

    fn run_body(
        &self,
        teams: Teams,
        pointees: &[Arc<Allocation>],
        find: Find<'_>,
    ) -> Result<(), Abort> {
        let run = |closure: &dyn Fn(&KernelCall<'_>)| {
            let call = KernelCall { launch: self, cluster: teams.cluster, find };
            panic::catch_unwind(AssertUnwindSafe(|| closure(&call))).map_err(|payload| {
                let panicked = |_| Abort::Misuse(format!("kernel `{}` panicked", self.name));
                payload.downcast().map_or_else(panicked, |abort| *abort)
            })
        };
        let is_open = Cell::new(true);
        // The PTX of a twin reads its gate itself.
        if self.is_twin && !matches!(self.body, Some(Body::Ptx(_))) {
            run(&|call| match call.arg(self.params.len() - 2) {
                0 => {}
                gate => is_open.set(call.read::<u32>(gate, 1) != [0]),
            })?;
        }
        match self.body().map_err(Abort::Misuse)? {
            _ if !is_open.get() => Ok(()),
            Body::Compiled(body) => {
                run(&declare_accesses)?;
                let args: Vec<_> = self
                    .params
                    .iter()
                    .map(|range| self.args[range.clone()].as_ptr().cast())
                    .collect();
                // SAFETY: whoever defined the body vouched for its parameters, and whoever launched
                // the kernel for what it does with them.
                let has_ended = unsafe { body(&self.shape, args.as_ptr()) };
                pointees.iter().try_for_each(|allocation| self.check_guards(allocation))?;
                if has_ended { Ok(()) } else { Err(Abort::Trap) }
            }
            Body::Closure(body) => run(&**body),
            // A panic would end the stream's thread, and leave all that waits for it waiting.
            Body::Ptx(kernel) => panic::catch_unwind(AssertUnwindSafe(|| {
                ptx::run(kernel, self, teams, pointees, find)
            }))
            .unwrap_or_else(|_| Err(Abort::Misuse(format!("kernel `{}` panicked", self.name)))),
        }
    }

    fn check_guards(&self, allocation: &Allocation) -> Result<(), Abort> {
        let Some(offset) = allocation.damaged_guard() else { return Ok(()) };
        let (address, len) =
            (allocation.address().wrapping_add_signed(offset as i64), allocation.len());
        Err(Abort::Misuse(format!(
            "kernel `{}` goes out of bounds: it writes at {address:#x}, at offset {offset} of a buffer of {len} bytes",
            self.name
        )))
    }
}

/// Two of the library's kernels stand in for the driver's fills and copies, and are checked as those are.
fn declare_accesses(call: &KernelCall<'_>) {
    let arg = |index| call.arg::<u64>(index);
    let access =
        |mode, address, len: u64| drop((len > 0).then(|| call.span(mode, address, len as usize)));
    match &*call.launch.name {
        "cuda_graph_fill" => {
            let [start, width, rows, pitch, size] = [0, 2, 3, 4, 5].map(arg);
            (0..rows).for_each(|row| access(Mode::Write, start + row * pitch * size, width * size));
        }
        "cuda_graph_copy" => {
            access(Mode::Read, arg(1), arg(2));
            access(Mode::Write, arg(0), arg(2));
        }
        _ => {}
    }
}

/// One launch, as a kernel's closure sees it. A wrong access ends the kernel, faults the device and
/// is reported as a [violation](crate::Sim::violations).
pub struct KernelCall<'a> {
    launch: &'a Launch,
    cluster: [u32; 3],
    find: Find<'a>,
}

impl KernelCall<'_> {
    /// The grid's dimensions, in blocks.
    pub fn blocks(&self) -> [u32; 3] {
        self.launch.shape[0]
    }

    /// A block's dimensions, in threads.
    pub fn threads(&self) -> [u32; 3] {
        self.launch.shape[1]
    }

    /// A cluster's dimensions, in blocks: ones if there are no clusters.
    pub fn cluster(&self) -> [u32; 3] {
        self.cluster
    }

    /// A block's dynamic shared memory.
    pub fn shared_bytes(&self) -> u32 {
        self.launch.shared_bytes
    }

    /// Whether a replay runs it as a twin that lets the next kernel start early.
    #[doc(hidden)]
    pub fn releases_early(&self) -> bool {
        self.launch.is_twin && self.arg::<u32>(self.launch.params.len() - 1) == 1
    }

    /// The argument at `index`. A pointer is a `u64`.
    pub fn arg<T: Pod>(&self, index: usize) -> T {
        let bytes = self.launch.params.get(index).map(|range| &self.launch.args[range.clone()]);
        let value = bytes.and_then(|bytes| bytemuck::try_pod_read_unaligned(bytes).ok());
        value.unwrap_or_else(|| {
            self.abort(format!("has no parameter {index} of {} bytes", size_of::<T>()))
        })
    }

    /// The `count` elements at `address`.
    pub fn read<T: Pod>(&self, address: u64, count: usize) -> Vec<T> {
        let span = self.span(Mode::Read, address, count.saturating_mul(size_of::<T>()));
        let mut elements = vec![T::zeroed(); count];
        // SAFETY: both sides have this many bytes, and any bytes are a valid `T`.
        unsafe { span.start().copy_to(elements.as_mut_ptr().cast(), span.len) };
        elements
    }

    /// Stores `elements` at `address`.
    pub fn write<T: Pod>(&self, address: u64, elements: &[T]) {
        let span = self.span(Mode::Write, address, size_of_val(elements));
        // SAFETY: both sides have this many bytes. Whoever launched the kernel vouched that the host
        // is not using them.
        unsafe { span.start().copy_from(elements.as_ptr().cast(), span.len) };
    }

    /// Does what `cudaGraphSetConditional` does.
    pub fn set_conditional(&self, handle: u64, value: u32) {
        conditional::cuda_sim_set_conditional(handle, value);
    }

    fn span(&self, mode: Mode, address: u64, len: usize) -> Span {
        let actor = Actor::Kernel(self.launch.name.clone());
        (self.find)(&actor, mode, address, len).unwrap_or_else(|miss| match miss {
            Miss::Freed => self.abort(format!("uses freed memory at {address:#x}")),
            Miss::Outside => self.abort(format!("goes out of bounds: {len} bytes at {address:#x}")),
        })
    }

    fn abort(&self, what: String) -> ! {
        panic::resume_unwind(Box::new(Abort::Misuse(format!(
            "kernel `{}` {what}",
            self.launch.name
        ))))
    }
}

impl fmt::Debug for KernelCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelCall({})", self.launch.name)
    }
}
