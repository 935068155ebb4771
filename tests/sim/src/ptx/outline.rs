//! Finds a module's kernels, functions and variables. What cannot be read is left out, so that its uses are reported.

use std::{collections::HashMap, ops::Range};

use super::{declaration::Declaration, tokens::Tokens};

pub(super) struct Definition {
    pub(super) results: Vec<Declaration>,
    pub(super) params: Vec<Declaration>,
    /// The text between its braces.
    pub(super) body: Range<usize>,
}

/// One of global or constant memory.
pub(super) struct Variable {
    pub(super) declaration: Declaration,
    /// The text between its name and its semicolon.
    pub(super) initializer: Range<usize>,
}

#[derive(Default)]
pub(super) struct Outline {
    pub(super) entries: HashMap<String, Definition>,
    pub(super) functions: Vec<Definition>,
    pub(super) function_indices: HashMap<String, usize>,
    pub(super) variables: Vec<Variable>,
    /// The size of each shared variable.
    pub(super) shared: HashMap<String, usize>,
    /// The source files, by their numbers.
    pub(super) files: HashMap<u64, String>,
}

fn params(tokens: &mut Tokens<'_>) -> Option<Vec<Declaration>> {
    if !tokens.eat("(") {
        return Some(Vec::new());
    }
    tokens.list(")", |tokens| tokens.expect(".param").and_then(|()| Declaration::parse(tokens)))
}

impl Definition {
    /// Reads what follows `.entry` or `.func`. A prototype gives nothing.
    fn parse(tokens: &mut Tokens<'_>) -> Option<(String, Self)> {
        let (results, name, params) = (params(tokens)?, tokens.name()?, params(tokens)?);
        loop {
            match tokens.next()? {
                ".pragma" => _ = tokens.through_semicolon(),
                ";" => return None,
                "{" => break,
                _ => {}
            }
        }
        Some((name.into(), Self { results, params, body: tokens.through_brace()? }))
    }

    /// The library puts a wait even into an empty body.
    pub(super) fn has_code(&self, text: &str) -> bool {
        let mut tokens = Tokens::new(text, self.body.clone());
        tokens.any(|token| !["griddepcontrol", ".wait", ";"].contains(&token))
    }
}

impl Outline {
    pub(super) fn of(text: &str) -> Self {
        let (mut this, mut tokens) = (Self::default(), Tokens::new(text, 0..text.len()));
        let mut is_extern = false;
        while let Some(token) = tokens.next() {
            this.read_item(token, is_extern, &mut tokens);
            is_extern = token == ".extern";
        }
        this
    }

    fn read_item(&mut self, first: &str, is_extern: bool, tokens: &mut Tokens<'_>) -> Option<()> {
        match first {
            ".entry" => self.entries.extend(Definition::parse(tokens)),
            ".func" => {
                let (name, definition) = Definition::parse(tokens)?;
                self.function_indices.insert(name, self.functions.len());
                self.functions.push(definition);
            }
            ".global" | ".const" if !is_extern => {
                let declaration = Declaration::parse(tokens)?;
                self.variables
                    .push(Variable { declaration, initializer: tokens.through_semicolon() });
            }
            ".shared" => {
                let Declaration { name, size, .. } = Declaration::parse(tokens)?;
                self.shared.insert(name, size);
            }
            ".file" => {
                self.files.insert(tokens.integer()?, tokens.next()?.trim_matches('"').into());
            }
            "{" => _ = tokens.through_brace(),
            _ => {}
        }
        Some(())
    }
}
