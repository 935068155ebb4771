//! A module's header, kernels and variables.

use super::{
    calls,
    code::Code,
    globals::Globals,
    kind::ParamKind,
    statement::{Statement, read_body, skip_file},
    tokens::{Tokens, is_name, offset},
};

pub(crate) struct Outline<'a> {
    pub(crate) text: &'a str,
    /// The major and the minor number, and where they stand.
    pub(super) version: Option<([u32; 2], [&'a str; 2])>,
    /// Such as 90, and the word that says so.
    pub(super) target: Option<(u32, &'a str)>,
    pub(super) is_for_debugger: bool,
    pub(crate) entries: Vec<Entry<'a>>,
    /// Each device function's name, for each declaration and for its body.
    pub(super) functions: Vec<(&'a str, Code<'a>)>,
    pub(super) globals: Globals<'a>,
}

/// A kernel that has a body.
pub(crate) struct Entry<'a> {
    pub(crate) name: &'a str,
    pub(crate) params: Vec<&'a str>,
    /// That of each parameter.
    pub(crate) kinds: Vec<ParamKind>,
    /// The one shape of block that it is compiled for.
    pub(crate) block: Option<[u32; 3]>,
    /// From `.entry` to the closing brace.
    pub(crate) text: &'a str,
    /// The parenthesis that closes its list of parameters, if it has one.
    pub(super) list_end: Option<&'a str>,
    /// The opening brace.
    pub(super) brace: &'a str,
    pub(super) code: Code<'a>,
}

/// Takes `X[, Y[, Z]]`.
fn shape(tokens: &mut Tokens<'_>) -> Option<[u32; 3]> {
    let mut shape = [tokens.number()?, 1, 1];
    for count in &mut shape[1..] {
        if tokens.take(",") {
            *count = tokens.number()?;
        }
    }
    Some(shape)
}

impl<'a> Outline<'a> {
    /// Gives `None` unless all of `text` can be read.
    pub(crate) fn of(text: &'a str) -> Option<Self> {
        let (version, target, is_for_debugger, entries, functions, globals) = Default::default();
        let mut this = Self { text, version, target, is_for_debugger, entries, functions, globals };
        let tokens = &mut Tokens { rest: text };
        while let Some(token) = tokens.next() {
            match token {
                ".version" => this.read_version(tokens)?,
                ".target" => this.read_target(tokens)?,
                ".address_size" => _ = tokens.number()?,
                ".file" => skip_file(tokens)?,
                ".section" => _ = tokens.until("}", drop)?,
                ".pragma" | ".alias" => _ = tokens.until(";", drop)?,
                ".visible" | ".extern" | ".weak" | ".common" | ";" => {}
                ".global" | ".const" | ".shared" | ".local" | ".tex" => {
                    let mut list = vec![token];
                    tokens.until(";", |token| list.push(token))?;
                    this.globals.note(&Statement::Directive(&list));
                }
                ".entry" => this.read_entry(token, tokens)?,
                ".func" => this.read_function(tokens)?,
                _ => return None,
            }
        }
        calls::inherit(this.entries.iter_mut().map(|entry| &mut entry.code), &this.functions);
        Some(this)
    }

    /// Whether its kernels may write variables of their own.
    pub(crate) fn has_writable_globals(&self) -> bool {
        self.globals.are_writable
    }

    fn read_version(&mut self, tokens: &mut Tokens<'a>) -> Option<()> {
        let [major, minor] = [tokens.next()?, tokens.next()?.strip_prefix('.')?];
        let version = ([major.parse().ok()?, minor.parse().ok()?], [major, minor]);
        self.version.replace(version).is_none().then_some(())
    }

    fn read_target(&mut self, tokens: &mut Tokens<'a>) -> Option<()> {
        loop {
            let word = tokens.next()?;
            self.is_for_debugger |= word == "debug";
            if let Some(number) = word.strip_prefix("sm_").or(word.strip_prefix("compute_")) {
                let number = number.trim_end_matches(char::is_alphabetic).parse().ok()?;
                self.target.replace((number, word)).is_none().then_some(())?;
            }
            if !tokens.take(",") {
                return Some(());
            }
        }
    }

    fn read_entry(&mut self, directive: &'a str, tokens: &mut Tokens<'a>) -> Option<()> {
        let (name, mut params, mut block) = (tokens.next().filter(|it| is_name(it))?, vec![], None);
        let (mut list_end, mut kinds) = (None, Vec::new());
        if tokens.take("(") {
            list_end = Some(tokens.until(")", |token| {
                params.extend(is_name(token).then_some(token));
                kinds.extend((token == ".param").then(ParamKind::default));
                if let Some(kind) = kinds.last_mut() {
                    *kind = kind.after(token);
                }
            })?);
        }
        let brace = loop {
            match tokens.next()? {
                ";" => return Some(()),
                brace @ "{" => break brace,
                ".reqntid" => block = shape(&mut tokens.clone()),
                ".pragma" => _ = tokens.until(";", drop)?,
                ".entry" | ".func" => return None,
                _ => {}
            }
        };
        let code = self.read_code(tokens)?;
        let text = &self.text[offset(self.text, directive)..offset(self.text, tokens.rest)];
        self.entries.push(Entry { name, params, kinds, block, text, list_end, brace, code });
        Some(())
    }

    fn read_function(&mut self, tokens: &mut Tokens<'a>) -> Option<()> {
        let (mut name, mut depth) = (None, 0i64);
        let code = loop {
            match tokens.next()? {
                ";" => break Code::default(),
                "{" => break self.read_code(tokens)?,
                ".pragma" => _ = tokens.until(";", drop)?,
                ".entry" | ".func" => return None,
                "(" => depth += 1,
                ")" => depth -= 1,
                word if depth == 0 && is_name(word) => name = name.or(Some(word)),
                _ => {}
            }
        };
        self.functions.push((name?, code));
        Some(())
    }

    fn read_code(&mut self, tokens: &mut Tokens<'a>) -> Option<Code<'a>> {
        let mut code = Code::default();
        read_body(tokens, |statement| {
            self.globals.note(&statement);
            match &statement {
                Statement::Instruction(instruction) => code.note(instruction),
                Statement::Directive(tokens) => code.has_variables |= tokens[0] == ".global",
            }
        })?;
        Some(code)
    }
}
