//! A step's work in words, with its kernel's arguments.
#![allow(unsafe_code)]

use cuda_handles::{Context, Module, ParamInfo, ParamKind, Result, Span, readable_name};

use crate::op::{Field, Hold, KernelAction, OperationData};

/// Of a longer argument, only this much is shown.
const SHOWN_BYTES: usize = 32;

/// Such as `100 f32 at 0x7f00`.
pub(super) fn buffer(hold: &Hold) -> Option<String> {
    let Span { start, end, .. } = hold.place()?;
    Some(match hold.element {
        Some(element) => {
            format!("{} {element} at {start:#x}", (end - start) / element.size() as u64)
        }
        None => format!("{} B at {start:#x}", end - start),
    })
}

/// `is_float` is what the kernel's PTX says.
fn scalar(bytes: &[u8], is_float: bool) -> String {
    let mut word = [0; 8];
    match bytes.len() {
        4 if is_float => format!("{:?}", bytemuck::pod_read_unaligned::<f32>(bytes)),
        8 if is_float => format!("{:?}", bytemuck::pod_read_unaligned::<f64>(bytes)),
        len @ (1 | 2 | 4 | 8) => {
            word[..len].copy_from_slice(bytes);
            let value = u64::from_le_bytes(word);
            // It may be negative, or an address.
            if value >> 31 == 0 { value.to_string() } else { format!("{value:#x}") }
        }
        len => {
            let shown =
                String::from_iter(bytes.iter().take(SHOWN_BYTES).map(|byte| format!("{byte:02x}")));
            format!("bytes {shown}{}", if len > SHOWN_BYTES { ".." } else { "" })
        }
    }
}

/// Such as
/// ``kernel `scale` on (1, 1, 1) blocks of (256, 1, 1) threads, with (100 f32 at 0x7f00, 2.0, 100)``.
pub(super) fn describe(context: &Context, data: &OperationData) -> Result<String> {
    let launch = data.action.as_kernel().filter(|it| !it.is_builtin);
    let Some(KernelAction { function, args, grid, .. }) = launch else {
        return Ok(data.describe(context)?.to_string());
    };
    // SAFETY: the operation holds its kernel, or its maker has vouched that the kernel outlives it.
    // It is a node of the replay's graph, which takes only kernels of its own context.
    let (name, params) =
        unsafe { (function.name(context)?, function.params(context, args.len())?) };
    let module = data.uses.owners_for(Field::Function).next();
    let kinds = module.map_or(&[][..], |module| Module::param_kinds_of(module, &name));
    let argument = |(index, &ParamInfo { offset, size }): (usize, &ParamInfo)| {
        let bytes = args.get(offset..offset + size)?;
        let holds =
            data.uses.holds.iter().filter(|it| it.field().is_within(&(offset..offset + size)));
        Some(match Vec::from_iter(holds.filter_map(buffer)).join(" and ") {
            buffers if buffers.is_empty() => {
                scalar(bytes, kinds.get(index) == Some(&ParamKind::Float))
            }
            buffers if size == size_of::<u64>() => buffers,
            buffers => format!("a struct with {buffers}"),
        })
    };
    let args = Vec::from_iter(params.iter().enumerate().filter_map(argument)).join(", ");
    let name = readable_name(&name);
    Ok(format!(
        "kernel `{name}` on {} blocks of {} threads, with ({args})",
        grid.blocks, grid.threads
    ))
}
