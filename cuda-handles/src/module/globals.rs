//! Whether a module has variables that its kernels may write, and so can pass to each other without an argument.

use std::collections::HashSet;

/// How compilers begin the names of string literals and of the tables of math functions.
const CONSTANTS: [&str; 3] = ["$str", "__unnamed_", "__cudart_"];

pub(super) fn are_in_cubin(elf: &[u8]) -> bool {
    const SECTION: &[u8] = b".nv.global";
    elf.windows(SECTION.len()).any(|name| name == SECTION)
}

fn words(statement: &str) -> impl Iterator<Item = &str> + Clone {
    statement
        .split(|c: char| !(c.is_alphanumeric() || "_$.%".contains(c)))
        .filter(|it| !it.is_empty())
}

/// Whether a variable of the global state space is named anywhere but in its declaration and in plain loads.
/// `code` has no comments or strings.
pub(super) fn are_writable_in_ptx(code: &str) -> bool {
    let mut variables = HashSet::new();
    code.split(';').any(|statement| {
        let (head, initializer) = statement.split_once('=').unwrap_or((statement, ""));
        let (mut head, mut before) = (words(head), "");
        // A pointer parameter can name the state space too.
        let declares = head.clone().any(|word| {
            let is_space = word == ".global" || word.starts_with(".global.");
            !std::mem::replace(&mut before, word).ends_with(".ptr") && is_space
        });
        if !declares {
            let is_load = head.any(|word| word.starts_with("ld."));
            return !is_load && words(statement).any(|word| variables.contains(word));
        }
        let names = head.skip_while(|word| !word.starts_with(".global"));
        let is_name = |word: &&str| !word.starts_with(|c: char| c == '.' || c.is_ascii_digit());
        let is_constant = |name: &&str| CONSTANTS.iter().any(|start| name.starts_with(start));
        variables.extend(names.filter(is_name).filter(|name| !is_constant(name)));
        words(initializer).any(|word| variables.contains(word))
    })
}

#[cfg(test)]
mod tests {
    use crate::module::declared;

    #[test]
    fn a_variable_counts_unless_it_is_only_loaded() {
        let module = |declaration: &str, code: &str| {
            let entry = ".entry k(.param .u64 .ptr .global .align 8 p)";
            let ptx = format!(".version 8.4\r\n{declaration}\r\n{entry} {{ {code} }}");
            declared::of(ptx.as_bytes()).has_globals
        };
        let counter = ".visible .global .align 4 .u32 n = 1;";
        assert!(!module("", "ld.param.u64 %rd, [p]; st.global.u32 [%rd], 1; mov.u64 %rd, p;"));
        assert!(!module(counter, "ld.global.u32 %r, [n]; st.global.u32 [%rd], %r; // mov n"));
        assert!(!module(".global .b8 $str$1[2] = {65, 0};", "mov.u64 %rd, $str$1;"));
        assert!(module(counter, "st.global.u32 [n+0], 2;"));
        assert!(module(counter, "atom.global.add.u32 %r, [n], 1;"));
        assert!(module(".global.u32 a[4], b[4];", "mov.u64 %rd, b;"));
        assert!(module(".global .attribute(.managed) .u32 n;", "cvta.global.u64 %rd, n;"));
        assert!(module(
            &format!("{counter} .global .u64 at = generic(n);"),
            "ld.global.u64 %rd, [at];"
        ));
    }
}
