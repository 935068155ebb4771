//! Turns the text of a kernel, and of the functions that it may call, into code.
//!
//! Each function here that decodes part of a statement gives `None` for what is not supported.

mod bits;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod memory;
mod operands;
mod scopes;
mod statement;

use std::{collections::HashMap, mem, ops::Range};

use self::{
    scopes::{Scopes, Symbol},
    statement::Statement,
};
use super::{
    Program,
    code::*,
    declaration::Declaration,
    outline::{Definition, Outline},
    tokens::Tokens,
    variables::Variables,
};
use crate::MAX_SHARED_BYTES;

struct Decoder<'a> {
    text: &'a str,
    outline: &'a Outline,
    variables: &'a Variables,
    kernel: Kernel,
    /// The functions that are called, and may not be decoded yet.
    wanted: Vec<usize>,
    /// The segments of the module's shared variables, once they are used.
    module_shared: HashMap<&'a str, usize>,

    function: Function,
    scopes: Scopes<'a>,
    /// Where the parameters end in each open scope, so that the calls of a function use the same bytes.
    param_ends: Vec<usize>,
    /// Each use of a label: its scope, its name and its statement.
    jumps: Vec<(usize, &'a str, Source)>,

    source: Source,
    ops: Vec<Op>,
    temporaries: Range<Register>,
}

pub(super) fn kernel(
    program: &Program,
    (outline, variables): (&Outline, &Variables),
    entry: &Definition,
    params: &[Range<usize>],
) -> Kernel {
    let kernel = Kernel {
        code: Vec::new(),
        labels: Vec::new(),
        registers: TEMPORARIES.end,
        constants: HashMap::new(),
        entry: Function::default(),
        functions: HashMap::new(),
        shared: Vec::new(),
        text: program.text.clone(),
        files: outline.files.clone(),
        timeout: program.timeout,
        spare_registers: Default::default(),
    };
    let mut decoder = Decoder {
        text: &program.text,
        outline,
        variables,
        kernel,
        wanted: Vec::new(),
        module_shared: HashMap::new(),
        function: Function::default(),
        scopes: Scopes::new(),
        param_ends: vec![0],
        jumps: Vec::new(),
        source: Source::default(),
        ops: Vec::new(),
        temporaries: TEMPORARIES,
    };
    for (param, range) in entry.params.iter().zip(params) {
        decoder.scopes.declare(&param.name, Symbol::Argument(range.clone()));
    }
    decoder.kernel.entry = decoder.body(entry);
    while let Some(index) = decoder.wanted.pop() {
        if !decoder.kernel.functions.contains_key(&index) {
            let function = decoder.device_function(&outline.functions[index]);
            decoder.kernel.functions.insert(index, function);
        }
    }
    decoder.kernel
}

impl<'a> Decoder<'a> {
    fn device_function(&mut self, definition: &'a Definition) -> Function {
        [self.function.results, self.function.params] = [&definition.results, &definition.params]
            .map(|list| list.iter().filter_map(|it| self.declare_param(&it.name, it)).collect());
        self.body(definition)
    }

    /// Decodes a function whose parameters are declared, and gets ready for the next.
    fn body(&mut self, definition: &Definition) -> Function {
        let (start, first_register) = (self.kernel.code.len(), self.kernel.registers);
        let mut tokens = Tokens::new(self.text, definition.body.clone());
        self.source = Source::default();
        while tokens.peek().is_some() {
            self.item(&mut tokens);
        }
        self.push(Op::Control(Control::Return), None);
        for (scope, name, source) in mem::take(&mut self.jumps) {
            let position = self.scopes.find_label(scope, name).unwrap_or_else(|| {
                self.source = source;
                self.push(Op::Control(Control::Unsupported), None);
                self.kernel.code.len() - 1
            });
            self.kernel.labels.push(position);
        }
        (self.scopes, self.param_ends) = (Scopes::new(), vec![0]);
        let registers = first_register..self.kernel.registers;
        Function { start, registers, ..mem::take(&mut self.function) }
    }

    /// Takes a brace, a label, a directive or a statement.
    fn item(&mut self, tokens: &mut Tokens<'a>) {
        let mut ahead = tokens.clone();
        if tokens.eat("{") {
            self.scopes.open();
            self.param_ends.extend(self.param_ends.last().copied());
        } else if tokens.eat("}") {
            self.scopes.close();
            self.param_ends.pop();
        } else if tokens.eat(".loc") {
            self.source.line = tokens.integer().zip(tokens.integer());
            tokens.skip_line();
        } else if let Some(label) = ahead.name().filter(|_| ahead.eat(":")) {
            *tokens = ahead;
            self.label(label, tokens);
        } else if !tokens.eat(";") {
            self.source.statement = tokens.through_semicolon();
            let tokens = Tokens::new(self.text, self.source.statement.clone());
            if tokens.peek().is_some_and(|token| token.starts_with('.')) {
                // The uses of what cannot be declared are reported.
                self.declaration(tokens);
            } else if self.statement(tokens).is_none() {
                self.push(Op::Control(Control::Unsupported), None);
            }
        }
    }

    fn label(&mut self, name: &'a str, tokens: &mut Tokens<'a>) {
        if !tokens.eat(".branchtargets") {
            self.scopes.declare_label(name, self.kernel.code.len());
        } else if let Some(labels) = tokens.list(";", Tokens::name) {
            let labels = labels.into_iter().map(|label| self.jump_to(label)).collect();
            self.scopes.declare(name, Symbol::Targets(labels));
        }
    }

    /// Gives an index into the kernel's labels, which are filled in at the end of the function.
    fn jump_to(&mut self, label: &'a str) -> usize {
        self.jumps.push((self.scopes.current(), label, self.source.clone()));
        self.kernel.labels.len() + self.jumps.len() - 1
    }

    fn declaration(&mut self, mut tokens: Tokens<'a>) -> Option<()> {
        let space = tokens.next()?;
        if space == ".reg" {
            return self.declare_registers(tokens);
        }
        let declaration = Declaration::parse(&mut tokens.clone())?;
        let name = tokens.find(|&token| token == declaration.name)?;
        let symbol = match space {
            ".param" => return self.declare_param(name, &declaration).map(drop),
            ".local" => Symbol::Local(
                declaration.place(&mut self.function.local_bytes, MAX_SEGMENT_BYTES)?.start,
            ),
            ".shared" => Symbol::Shared(self.shared_segment(name, declaration.size)?),
            _ => return None,
        };
        self.scopes.declare(name, symbol);
        Some(())
    }

    fn declare_registers(&mut self, mut tokens: Tokens<'a>) -> Option<()> {
        super::number::Type::parse(tokens.next()?)?;
        loop {
            let name = tokens.name()?;
            if tokens.eat("<") {
                self.scopes.declare_numbered(name, tokens.integer()?);
                tokens.expect(">")?;
            } else {
                self.scopes.declare(name, Symbol::Register(None));
            }
            if !tokens.eat(",") {
                return Some(());
            }
        }
    }

    fn declare_param(&mut self, name: &'a str, it: &Declaration) -> Option<Range<usize>> {
        let range = it.place(self.param_ends.last_mut()?, MAX_SEGMENT_BYTES)?;
        self.function.param_bytes = self.function.param_bytes.max(range.end);
        self.scopes.declare(name, Symbol::Param(range.clone()));
        Some(range)
    }

    /// All arrays of open length are the dynamic shared memory.
    fn shared_segment(&mut self, name: &str, size: usize) -> Option<usize> {
        let shared = &mut self.kernel.shared;
        let room = MAX_SHARED_BYTES as usize - shared.iter().map(|(_, size)| size).sum::<usize>();
        if size == 0 {
            return Some(0);
        }
        (size <= room && shared.len() + 1 < MAX_SEGMENTS).then(|| {
            shared.push((name.into(), size));
            shared.len()
        })
    }

    fn statement(&mut self, tokens: Tokens<'a>) -> Option<()> {
        (self.ops, self.temporaries) = (Vec::new(), TEMPORARIES);
        let mut statement = Statement::parse(tokens)?;
        let mut guard = match statement.guard {
            Some((name, value)) => Some((self.register(name)?, value)),
            None => None,
        };
        self.instruction(&mut statement).filter(|()| statement.modifiers.is_empty())?;
        // One of the instructions may change the predicate.
        if let Some((predicate, _)) = guard.as_mut().filter(|_| self.ops.len() > 1) {
            self.push(operands::copy(GUARD, mem::replace(predicate, GUARD)), None);
        }
        mem::take(&mut self.ops).into_iter().for_each(|op| self.push(op, guard));
        Some(())
    }

    fn instruction(&mut self, s: &mut Statement<'a>) -> Option<()> {
        match s.opcode {
            "mov" => self.mov(s),
            "cvt" => self.convert(s),
            "set" | "setp" => self.compare(s),
            "selp" | "slct" => self.select(s),
            "ld" | "ldu" => self.load(s),
            "st" => self.store(s),
            "atom" | "red" => self.atomic(s),
            "cp" => self.copy_async(s),
            "cvta" | "isspacep" => self.convert_address(s),
            "bar" | "barrier" => self.barrier(s),
            "shfl" | "vote" | "match" | "redux" => self.collective(s),
            "call" => self.call(s),
            "bra" | "brx" | "ret" | "exit" | "trap" | "nanosleep" | "activemask" | "membar"
            | "fence" | "griddepcontrol" | "pmevent" | "prefetch" | "prefetchu" => self.control(s),
            "and" | "or" | "xor" | "not" | "cnot" | "lop3" | "shl" | "shr" | "shf" | "popc"
            | "clz" | "bfind" | "brev" | "bfe" | "bfi" | "prmt" | "bmsk" | "szext" | "fns" => {
                self.bits(s)
            }
            _ if s.modifiers.has_float() => self.float(s),
            _ => self.integer(s),
        }
    }

    fn push(&mut self, op: Op, guard: Option<(Register, bool)>) {
        self.kernel.code.push(Instruction { op, guard, source: self.source.clone() });
    }
}
