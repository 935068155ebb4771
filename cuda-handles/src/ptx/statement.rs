//! The statements of a function's body.

use super::tokens::{Tokens, is_name};

pub(super) struct Instruction<'a, 'list> {
    pub(super) is_predicated: bool,
    pub(super) opcode: &'a str,
    /// Each with its dot.
    pub(super) modifiers: &'list [&'a str],
    /// Their tokens, with the commas and brackets.
    pub(super) operands: &'list [&'a str],
}

pub(super) enum Statement<'a, 'list> {
    Instruction(Instruction<'a, 'list>),
    /// The tokens of a declaration, or of another directive.
    Directive(&'list [&'a str]),
}

impl Instruction<'_, '_> {
    /// `.param` also stands for `.param::entry`, and so on.
    pub(super) fn has(&self, modifiers: &[&str]) -> bool {
        let mut stems =
            self.modifiers.iter().map(|it| it.split_once(':').map_or(*it, |(stem, _)| stem));
        stems.any(|stem| modifiers.contains(&stem))
    }

    /// Whether it has an address.
    pub(super) fn touches_memory(&self) -> bool {
        self.operands.contains(&"[")
    }

    pub(super) fn loads_param(&self) -> bool {
        self.opcode == "ld" && self.has(&[".param"])
    }
}

/// Takes what follows `.loc`, which has no semicolon.
fn skip_location(tokens: &mut Tokens<'_>) -> Option<()> {
    let skip_position =
        |tokens: &mut Tokens<'_>| (0..3).try_for_each(|_| tokens.number().map(drop));
    skip_position(tokens)?;
    while tokens.take(",") {
        match tokens.next()? {
            "inlined_at" => skip_position(tokens)?,
            "function_name" => {
                tokens.next()?;
                if tokens.take("+") {
                    tokens.number()?;
                }
            }
            _ => return None,
        }
    }
    Some(())
}

/// Takes what follows `.file`, which has no semicolon.
pub(super) fn skip_file(tokens: &mut Tokens<'_>) -> Option<()> {
    tokens.number()?;
    tokens.next().filter(|name| name.starts_with('"'))?;
    while tokens.take(",") {
        tokens.next()?;
    }
    Some(())
}

/// Takes a body whose opening brace has been taken, and gives `visit` its statements at every
/// depth.
pub(super) fn read_body<'a>(
    tokens: &mut Tokens<'a>,
    mut visit: impl FnMut(Statement<'a, '_>),
) -> Option<()> {
    let (mut depth, mut list) = (1usize, Vec::new());
    while depth > 0 {
        list.clear();
        match tokens.next()? {
            "{" => depth += 1,
            "}" => depth -= 1,
            ";" => {}
            ".loc" => skip_location(tokens)?,
            ".file" => skip_file(tokens)?,
            directive @ (".reg" | ".param" | ".local" | ".shared" | ".global" | ".const"
            | ".pragma" | ".callprototype" | ".calltargets" | ".branchtargets") => {
                list.push(directive);
                tokens.until(";", |token| list.push(token))?;
                visit(Statement::Directive(&list));
            }
            label if is_name(label) && tokens.take(":") => {}
            mut opcode => {
                let is_predicated = opcode == "@";
                if is_predicated {
                    tokens.take("!");
                    opcode = tokens.next().and_then(|_predicate| tokens.next())?;
                }
                is_name(opcode).then_some(())?;
                tokens.until(";", |token| list.push(token))?;
                let count = list.iter().take_while(|token| token.starts_with('.')).count();
                let (modifiers, operands) = list.split_at(count);
                visit(Statement::Instruction(Instruction {
                    is_predicated,
                    opcode,
                    modifiers,
                    operands,
                }));
            }
        }
    }
    Some(())
}
