//! Whether a module has variables that its kernels may write, and so can pass to each other without
//! an argument.

use std::collections::HashSet;

use super::{statement::Statement, tokens::is_name};

/// How compilers begin the names of string literals and of the tables of math functions.
const CONSTANTS: [&str; 3] = ["$str", "__unnamed_", "__cudart_"];

#[derive(Default)]
pub(super) struct Globals<'a> {
    pub(super) names: HashSet<&'a str>,
    /// Whether one is named anywhere but in its declaration and in plain loads.
    pub(super) are_writable: bool,
}

impl<'a> Globals<'a> {
    pub(super) fn note(&mut self, statement: &Statement<'a, '_>) {
        match statement {
            _ if self.are_writable => {}
            Statement::Instruction(it) if self.names.is_empty() || it.opcode == "ld" => {}
            Statement::Instruction(it) => it.operands.iter().for_each(|token| self.note_use(token)),
            Statement::Directive(tokens) => self.note_declaration(tokens),
        }
    }

    fn note_use(&mut self, token: &str) {
        self.are_writable |= is_name(token) && self.names.contains(token);
    }

    /// It can have several variables, each with an initializer.
    fn note_declaration(&mut self, tokens: &[&'a str]) {
        let (is_global, mut is_initializer, mut depth) =
            (tokens.first() == Some(&".global"), false, 0i64);
        for &token in tokens {
            match token {
                "{" | "(" => depth += 1,
                "}" | ")" => depth -= 1,
                "=" => is_initializer = true,
                "," if depth == 0 => is_initializer = false,
                _ if is_initializer => self.note_use(token),
                // `n<4>` declares `n0` to `n3`, which no compiler does with variables.
                "<" => self.are_writable |= is_global,
                _ if CONSTANTS.iter().any(|start| token.starts_with(start)) => {}
                _ => self.names.extend((is_global && is_name(token)).then_some(token)),
            }
        }
    }
}
