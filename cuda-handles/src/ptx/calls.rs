//! Gives each kernel the traits of the device functions that it can reach.

use std::collections::HashMap;

use super::code::{Code, Trait, Traits};

/// A function can be among `functions` several times, with no code where it is only declared.
pub(super) fn inherit<'a: 'b, 'b>(
    kernels: impl Iterator<Item = &'b mut Code<'a>>,
    functions: &[(&'a str, Code<'a>)],
) {
    let mut traits =
        HashMap::<&str, Traits>::from_iter(functions.iter().map(|it| (it.0, Traits::default())));
    // A call through a register or an alias can reach any function, and need not reach a wait.
    let all = functions.iter().fold(Traits::default(), |all, (_, code)| all.with(code.traits));
    let unknown = all.without(Trait::Wait);

    let (mut callers, mut pending) = (HashMap::<&str, Vec<&str>>::new(), Vec::new());
    for (name, code) in functions {
        pending.push((*name, code.traits));
        for callee in &code.callees {
            match traits.contains_key(callee) {
                true => callers.entry(callee).or_default().push(name),
                false => pending.push((name, unknown)),
            }
        }
    }
    // A function's callers are told again only when it gains a trait, of which there are few.
    while let Some((name, more)) = pending.pop() {
        let own = traits.entry(name).or_default();
        if own.with(more) != *own {
            *own = own.with(more);
            pending.extend(callers.get(name).into_iter().flatten().map(|&caller| (caller, *own)));
        }
    }
    for kernel in kernels {
        let reached = kernel.callees.iter().map(|callee| *traits.get(callee).unwrap_or(&unknown));
        kernel.traits = reached.fold(kernel.traits, Traits::with);
    }
}
