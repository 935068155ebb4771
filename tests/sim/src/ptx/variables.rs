//! A module's global and constant variables. Each is an allocation of its own, and so has exact bounds.

use std::{collections::HashMap, sync::Arc};

use super::{
    code::FUNCTIONS,
    number::Literal,
    outline::{Outline, Variable},
    tokens::Tokens,
};
use crate::memory::{Allocation, Heap, Place};

#[derive(Default)]
pub(super) struct Variables(HashMap<String, Arc<Allocation>>);

/// Gives the address of a variable or a function.
type Addresses<'a> = &'a dyn Fn(&str) -> Option<u64>;

/// Reads `name`, `generic(name)`, or either with a displacement.
fn address(tokens: &mut Tokens<'_>, addresses: Addresses<'_>) -> Option<u64> {
    let mut name = tokens.name()?;
    if name == "generic" && tokens.eat("(") {
        name = tokens.name()?;
        tokens.expect(")")?;
    }
    Some(addresses(name)?.wrapping_add(tokens.displacement()?))
}

/// The first bytes of a variable. The rest are zero.
fn initial_bytes(text: &str, variable: &Variable, addresses: Addresses<'_>) -> Option<Vec<u8>> {
    let (mut tokens, ty) =
        (Tokens::new(text, variable.initializer.clone()), variable.declaration.ty);
    let element = |tokens: &mut Tokens<'_>| match tokens.literal() {
        // A mask picks one byte of an address, for a packed structure.
        Some(Literal::Integer(mask)) if tokens.eat("(") => {
            let byte = (address(tokens, addresses)? & mask).checked_shr(mask.trailing_zeros());
            tokens.expect(")").and(byte)
        }
        Some(literal) => literal.bits(ty),
        None => address(tokens, addresses),
    };
    let elements = match tokens.eat("=") {
        false => Vec::new(),
        true if tokens.eat("{") => tokens.list("}", element)?,
        true => vec![element(&mut tokens)?],
    };
    let bytes = elements.into_iter().flat_map(|it| it.to_le_bytes().into_iter().take(ty.bytes()));
    tokens.next().is_none().then(|| bytes.collect())
}

impl Variables {
    /// Leaves out those that cannot be read, and those for which a device of `capacity` bytes has no room.
    pub(super) fn allocate(
        text: &str,
        outline: &Outline,
        heap: &mut Heap,
        device: usize,
        capacity: usize,
    ) -> Self {
        let mut this = Self::default();
        let mut placed = Vec::new();
        for variable in &outline.variables {
            let Some(bytes) = initial_bytes(text, variable, &|_| Some(0)) else { continue };
            let (name, size) =
                (&variable.declaration.name, variable.declaration.size.max(bytes.len()));
            if !this.0.contains_key(name)
                && size <= capacity.saturating_sub(heap.device_bytes(device))
                && let Some(address) = heap.allocate(Place::Device, device, size)
                && let Ok(span) = heap.find(address, size)
            {
                this.0.insert(name.clone(), span.allocation.clone());
                placed.push((variable, span));
            }
        }
        for (variable, span) in placed {
            match initial_bytes(text, variable, &|name| this.address(outline, name)) {
                // SAFETY: the allocation is new, and has room for as many bytes as the first reading gave.
                Some(bytes) => unsafe {
                    span.start().write_bytes(0, span.len);
                    span.start().copy_from(bytes.as_ptr(), bytes.len());
                },
                None => {
                    this.0.remove(&variable.declaration.name);
                    heap.free(&span.allocation);
                }
            }
        }
        this
    }

    /// Of a variable or a function.
    pub(super) fn address(&self, outline: &Outline, name: &str) -> Option<u64> {
        let function = || outline.function_indices.get(name).map(|&index| FUNCTIONS + index as u64);
        self.0.get(name).map(|allocation| allocation.address()).or_else(function)
    }

    pub(super) fn allocations(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.0.values()
    }
}
