//! Calls of device functions, and of those that the driver provides.
//!
//! Each frame is two segments of its thread's local memory: the parameters, and then the variables.

use cuda_sys::CUresult;

use super::{
    fault::Faults,
    printf,
    segments::Segments,
    warp::{Group, Scope, Warp},
};
use crate::{conditional, ptx::code::*};

/// Both are more than a GPU gives by default.
const MAX_DEPTH: usize = 1024;
const MAX_STACK_BYTES: usize = 512 << 10;

struct Frame {
    /// Of the call.
    position: usize,
    function: usize,
    /// The function's registers, if it was running already.
    saved: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Thread {
    pub(super) memory: Segments,
    frames: Vec<Frame>,
}

impl Thread {
    pub(super) fn start(&mut self, entry: &Function) {
        self.frames.clear();
        self.memory.truncate(0);
        if entry.param_bytes + entry.local_bytes > 0 {
            self.push_segments(entry);
        }
    }

    fn push_segments(&mut self, function: &Function) {
        self.memory.push(function.param_bytes);
        self.memory.push(function.local_bytes);
    }
}

/// One lane's view of memory.
struct Reader<'a, 'scope, 'grid>(&'a mut Warp, &'a mut Scope<'scope, 'grid>, usize);

impl printf::Memory for Reader<'_, '_, '_> {
    fn read(&mut self, address: u64, len: u64) -> Faults<u64> {
        self.0.read(self.1, self.2, address, len)
    }
}

impl Warp {
    pub(super) fn call(&mut self, scope: &mut Scope<'_, '_>, call: &Call, group: Group) -> Faults {
        for lane in lanes(group.mask) {
            let alone = Group { mask: 1 << lane, ..group };
            match call.callee {
                Callee::Function(index) => self.enter(scope.grid.kernel, call, index, alone)?,
                Callee::Pointer(pointer) => {
                    let index = self.registers[pointer][lane].wrapping_sub(FUNCTIONS);
                    self.enter(scope.grid.kernel, call, index as usize, alone)?
                }
                _ => {
                    self.call_driver(scope, call, lane, 2 * group.depth)?;
                    self.add(alone.next());
                }
            }
        }
        Ok(())
    }

    /// The group is one lane.
    fn enter(&mut self, kernel: &Kernel, call: &Call, index: usize, group: Group) -> Faults {
        let (lane, depth) = (group.mask.trailing_zeros() as usize, group.depth + 1);
        let Some(function) = kernel.functions.get(&index) else {
            let what = "calls through a pointer that is to no function of its module".to_owned();
            return Err(self.fault(lane, CUresult::CUDA_ERROR_INVALID_PC, what));
        };
        let thread = &mut self.threads[lane];
        if depth > MAX_DEPTH || thread.memory.bytes() > MAX_STACK_BYTES {
            let what = format!("overflows its stack, {depth} calls deep");
            return Err(self.fault(lane, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what));
        }
        let is_running = thread.frames.iter().any(|frame| frame.function == index);
        let registers = if is_running { &self.registers[function.registers.clone()] } else { &[] };
        let saved = registers.iter().map(|register| register[lane]).collect();
        thread.frames.push(Frame { position: group.position, function: index, saved });
        if thread.memory.is_empty() {
            thread.push_segments(&kernel.entry);
        }
        thread.push_segments(function);
        for (arg, param) in call.args.iter().zip(&function.params) {
            thread.memory.copy((2 * group.depth, arg), (2 * depth, param));
        }
        self.registers[FRAME][lane] = segment_address(2 * depth);
        self.add(Group { depth, ..group.at(function.start) });
        Ok(())
    }

    pub(super) fn leave(&mut self, kernel: &Kernel, group: Group) {
        let depth = group.depth - 1;
        for lane in lanes(group.mask) {
            let thread = &mut self.threads[lane];
            let frame =
                thread.frames.pop().expect("a lane has a frame for each call that it is in");
            let function = &kernel.functions[&frame.function];
            if let Op::Control(Control::Call(call)) = &kernel.code[frame.position].op {
                for (result, to) in function.results.iter().zip(&call.results) {
                    thread.memory.copy((2 * group.depth, result), (2 * depth, to));
                }
            }
            thread.memory.truncate(2 * group.depth);
            for (register, value) in function.registers.clone().zip(frame.saved) {
                self.registers[register][lane] = value;
            }
            self.registers[FRAME][lane] = segment_address(2 * depth);
            self.add(Group { mask: 1 << lane, depth, ..group.at(frame.position + 1) });
        }
    }

    /// Each of these has arguments, which are in this segment.
    fn call_driver(
        &mut self,
        scope: &mut Scope<'_, '_>,
        call: &Call,
        lane: usize,
        segment: usize,
    ) -> Faults {
        use printf::Memory;
        let params = self.threads[lane].memory.get(segment);
        let integer =
            |bytes: &[u8]| bytes.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte));
        let args = Vec::from_iter(call.args.iter().map(|range| integer(&params[range.clone()])));
        let reader = &mut Reader(self, scope, lane);
        match call.callee {
            Callee::Print => {
                let (text, count) = printf::format(reader, args[0], args[1])?;
                print!("{}", String::from_utf8_lossy(&text));
                let params = self.threads[lane].memory.get(segment);
                let result = call.results.first().map_or(&mut [][..], |it| &mut params[it.clone()]);
                result.iter_mut().zip(count.to_le_bytes()).for_each(|(to, byte)| *to = byte);
            }
            Callee::FailAssertion => {
                let (claim, file) = (reader.string(args[0])?, reader.string(args[1])?);
                let [claim, file] = [&claim, &file].map(|it| it.to_string_lossy());
                let what = format!("fails the assertion `{claim}` of {file}:{}", args[2]);
                return Err(self.fault(lane, CUresult::CUDA_ERROR_ASSERT, what));
            }
            _ => conditional::cuda_sim_set_conditional(args[0], args[1] as u32),
        }
        Ok(())
    }
}
