//! Whether a module has variables that its kernels may write, and so can pass to each other without an argument.

use std::collections::HashSet;

use super::{statement::Statement, tokens::is_name};

/// How compilers begin the names of string literals and of the tables of math functions.
const CONSTANTS: [&str; 3] = ["$str", "__unnamed_", "__cudart_"];

#[derive(Default)]
pub(super) struct Globals<'a> {
    names: HashSet<&'a str>,
    /// Whether one is named anywhere but in its declaration and in plain loads.
    pub(super) are_writable: bool,
}

impl<'a> Globals<'a> {
    pub(super) fn note(&mut self, statement: &Statement<'a, '_>) {
        let used = match statement {
            _ if self.are_writable => return,
            Statement::Instruction(it) if self.names.is_empty() || it.opcode == "ld" => return,
            Statement::Instruction(it) => it.operands,
            Statement::Directive(tokens) => {
                let end = tokens.iter().position(|&it| it == "=").unwrap_or(tokens.len());
                let (declaration, initializer) = tokens.split_at(end);
                let is_constant = |name: &&str| CONSTANTS.iter().any(|it| name.starts_with(it));
                if declaration.first() == Some(&".global") {
                    let names = declaration.iter().copied().filter(|it| is_name(it));
                    self.names.extend(names.filter(|name| !is_constant(name)));
                }
                initializer
            }
        };
        self.are_writable = used.iter().any(|token| is_name(token) && self.names.contains(token));
    }
}
