//! Compares a signature with what the driver and the PTX tell of a kernel. Only what is certainly
//! wrong is refused.

use std::any::{TypeId, type_name};

use cuda_handles::{Function, ParamKind, Result};

use crate::base::error::invalid;

/// The type of one parameter of a signature. Outside this crate it has no name.
#[derive(Clone, Debug)]
pub struct Given {
    pub(super) name: &'static str,
    pub(super) kind: ParamKind,
    /// The offset of each [`ConstPtr`](crate::ConstPtr) within it.
    pub(super) const_pointers: Vec<usize>,
    /// The type of its elements, if it is a pointer.
    pub(super) pointee: Option<TypeId>,
}

impl Given {
    pub(super) fn of<T: ?Sized>(kind: ParamKind) -> Self {
        Self { name: type_name::<T>(), kind, const_pointers: Vec::new(), pointee: None }
    }

    /// Any type but a plain number can stand for anything of its size, and so can the bits of a
    /// 16-bit float.
    pub(super) fn plain<T: 'static>() -> Self {
        let floats = [TypeId::of::<f32>(), TypeId::of::<f64>()];
        let integers = [
            TypeId::of::<u32>(),
            TypeId::of::<i32>(),
            TypeId::of::<u64>(),
            TypeId::of::<i64>(),
            TypeId::of::<usize>(),
            TypeId::of::<isize>(),
        ];
        Self::of::<T>(match TypeId::of::<T>() {
            id if floats.contains(&id) => ParamKind::Float,
            id if integers.contains(&id) => ParamKind::Integer,
            _ => ParamKind::Untyped,
        })
    }

    /// Its name without the paths of modules.
    fn short_name(&self) -> String {
        let without_module =
            |part| str::trim_end_matches(part, |it: char| it.is_alphanumeric() || it == '_');
        let (paths, last) = self.name.rsplit_once("::").unwrap_or(("", self.name));
        paths.split("::").map(without_module).chain([last]).collect()
    }
}

/// `sizes` and `given` are those of each parameter of the signature.
pub(super) fn check(
    function: &Function,
    sizes: impl Iterator<Item = usize>,
    given: &[Given],
) -> Result<()> {
    let params = function.params();
    if given.len() != params.len() {
        let (ours, theirs) = (given.len(), params.len());
        return Err(invalid(format!("it has {theirs} parameters and the signature has {ours}")));
    }
    for (index, (param, size)) in params.iter().zip(sizes).enumerate() {
        if param.size != size {
            return Err(invalid(format!(
                "its parameter {index} has {} bytes, and the signature's has {size}, as `{}`",
                param.size,
                given[index].short_name()
            )));
        }
    }
    for (index, (given, &kind)) in given.iter().zip(function.param_kinds()).enumerate() {
        let (declared, remedy) = match (kind, given.kind, params[index].size) {
            (ParamKind::Float, ParamKind::Integer, 4) => ("a `float`", "`f32`"),
            (ParamKind::Float, ParamKind::Integer, _) => ("a `double`", "`f64`"),
            (ParamKind::Integer, ParamKind::Float, 4) => ("a 32-bit integer", "`u32` or `i32`"),
            (ParamKind::Integer, ParamKind::Float, _) => {
                ("a pointer or a 64-bit integer", "a `DevicePtr`, a `ConstPtr`, `u64` or `i64`")
            }
            _ => continue,
        };
        return Err(invalid(format!(
            "its parameter {index} is {declared}, and the signature's is `{}`; make that {remedy}",
            given.short_name()
        )));
    }
    let types = function.param_types().filter(|types| types.len() == given.len());
    for (index, (given, declared)) in given.iter().zip(types.unwrap_or_default()).enumerate() {
        let (wrong, right) = match declared.trim_start_matches("const ") {
            "float*" => (TypeId::of::<f64>(), "f32"),
            "double*" => (TypeId::of::<f32>(), "f64"),
            _ => continue,
        };
        if given.pointee == Some(wrong) {
            return Err(invalid(format!(
                "its parameter {index} is a `{declared}`, and the signature's is `{}`; give that `{right}` elements",
                given.short_name()
            )));
        }
    }
    for (index, given) in given.iter().enumerate() {
        let is_written = |&&offset: &&usize| function.writes_through(index, offset);
        if let Some(offset) = given.const_pointers.iter().find(is_written) {
            let name = given.short_name();
            let what = match given.kind {
                ParamKind::Untyped => format!(
                    "the pointer at byte {offset} of its parameter {index}, which is a `ConstPtr` in the signature's `{name}`"
                ),
                _ => format!("its parameter {index}, and the signature's is `{name}`"),
            };
            return Err(invalid(format!("it writes through {what}"))
                .advising("make that a `DevicePtr`, so that other work on the buffer is ordered around the write"));
        }
    }
    Ok(())
}
