//! A step of the decoder, as data from which our side and the baseline each make their launch.

use std::borrow::Cow;

use cuda_graph::{ConstPtr, DeviceBuffer, DevicePtr, Grid, Launch, Module, Result, handles};

use crate::raw::PackedLaunch;

pub const PTX: &str = include_str!("../../kernels/decoder.ptx");

/// The bits of a bf16.
pub type Bf16 = u16;

type In = ConstPtr<Bf16>;
type Out = DevicePtr<Bf16>;

/// A kernel, by its signature: the operands that it only reads, the one that it writes, and its scalars.
#[derive(Clone)]
pub enum Kernel {
    Unary1(cuda_graph::Kernel<(In, Out, u32)>),
    Unary2(cuda_graph::Kernel<(In, Out, u32, u32)>),
    Binary1(cuda_graph::Kernel<(In, In, Out, u32)>),
    Binary2(cuda_graph::Kernel<(In, In, Out, u32, u32)>),
    Binary4(cuda_graph::Kernel<(In, In, Out, u32, u32, u32, u32)>),
}

impl Kernel {
    fn name(&self) -> &str {
        match self {
            Self::Unary1(kernel) => kernel.name(),
            Self::Unary2(kernel) => kernel.name(),
            Self::Binary1(kernel) => kernel.name(),
            Self::Binary2(kernel) => kernel.name(),
            Self::Binary4(kernel) => kernel.name(),
        }
    }
}

/// The kernels of `decoder.cu`.
pub struct Kernels {
    pub rms_norm: Kernel,
    pub product: Kernel,
    pub rotate: Kernel,
    pub write_cache: Kernel,
    pub score: Kernel,
    pub attend: Kernel,
    pub add: Kernel,
    pub mix: Kernel,
}

impl Kernels {
    pub fn of(module: &Module) -> Result<Self> {
        Ok(Self {
            rms_norm: Kernel::Binary1(module.kernel("rms_norm")?),
            product: Kernel::Binary2(module.kernel("product")?),
            rotate: Kernel::Unary2(module.kernel("rotate")?),
            write_cache: Kernel::Unary2(module.kernel("write_cache")?),
            score: Kernel::Binary4(module.kernel("score")?),
            attend: Kernel::Binary4(module.kernel("attend")?),
            add: Kernel::Unary1(module.kernel("add")?),
            mix: Kernel::Binary1(module.kernel("mix")?),
        })
    }
}

#[derive(Clone)]
pub enum Operand {
    /// Weights, a cache or the residual, which outlast a launch.
    Lasting(DeviceBuffer<Bf16>),
    /// The number of a temporary, which a launch writes in full before it reads it.
    Temporary(usize),
}

/// Whoever makes one sees to it that the kernel stays within its operands.
pub struct Step {
    pub kernel: Kernel,
    /// The blocks, and the threads of each.
    pub grid: [u32; 2],
    pub operands: Vec<Operand>,
    pub scalars: Vec<u32>,
}

impl Step {
    /// # Safety
    /// `temporary` gives, for each number, a buffer of that temporary's length that is aligned to 16 bytes.
    pub unsafe fn launch(
        &self,
        temporary: impl Fn(usize) -> Result<DeviceBuffer<Bf16>>,
    ) -> Result<Launch> {
        let operand = |index: usize| match &self.operands[index] {
            Operand::Lasting(buffer) => Ok(Cow::Borrowed(buffer)),
            Operand::Temporary(number) => temporary(*number).map(Cow::Owned),
        };
        let (grid, s) = (Grid::new(self.grid[0], self.grid[1]), &self.scalars);
        let (a, b) = (&*operand(0)?, &*operand(1)?);
        // SAFETY: the step's maker vouches for the sizes, and the caller for the temporaries. Each kernel
        // writes only its last operand.
        Ok(unsafe {
            match &self.kernel {
                Kernel::Unary1(kernel) => kernel.launch(grid, (a, b, s[0])),
                Kernel::Unary2(kernel) => kernel.launch(grid, (a, b, s[0], s[1])),
                Kernel::Binary1(kernel) => kernel.launch(grid, (a, b, &*operand(2)?, s[0])),
                Kernel::Binary2(kernel) => kernel.launch(grid, (a, b, &*operand(2)?, s[0], s[1])),
                Kernel::Binary4(kernel) => {
                    kernel.launch(grid, (a, b, &*operand(2)?, s[0], s[1], s[2], s[3]))
                }
            }
        })
    }

    /// # Safety
    /// `module` is of [`PTX`], and `temporaries` are as for [`launch`](Self::launch), by number. They and the
    /// step outlive the work that the launch is put in.
    pub unsafe fn raw_launch(
        &self,
        module: &handles::Module,
        temporaries: &[DeviceBuffer<Bf16>],
    ) -> Result<PackedLaunch> {
        let address = |operand: &Operand| match operand {
            Operand::Lasting(buffer) => buffer.address(),
            Operand::Temporary(number) => temporaries[*number].address(),
        };
        let pointers: Vec<_> = self.operands.iter().map(address).collect();
        let function = module.function(self.kernel.name())?.as_raw();
        // SAFETY: the step's maker vouches for the sizes, and the caller for the rest.
        Ok(unsafe { PackedLaunch::new(function, self.grid, &pointers, &self.scalars) })
    }
}
