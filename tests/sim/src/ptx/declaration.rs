//! The declaration of a variable or a parameter.

use std::ops::Range;

use super::{number::Type, tokens::Tokens};

pub(super) struct Declaration {
    pub(super) name: String,
    pub(super) ty: Type,
    pub(super) align: usize,
    /// It is zero for an array whose length is left open.
    pub(super) size: usize,
}

impl Declaration {
    /// Reads what follows the state space, as in `.align 4 .b8 tile[32][33]`.
    pub(super) fn parse(tokens: &mut Tokens<'_>) -> Option<Self> {
        let (mut ty, mut align, mut count) = (None, None, 1usize);
        while let Some(word) = tokens.next_if(|token| token.starts_with('.')) {
            match word {
                ".align" if ty.is_none() => align = Some(tokens.integer()?.try_into().ok()?),
                // These describe what a kernel's parameter points to.
                ".align" => _ = tokens.integer()?,
                ".ptr" | ".global" | ".const" | ".shared" | ".local" => {}
                ".attribute" => _ = tokens.find(|&token| token == ")")?,
                ".v2" => count = 2,
                ".v4" => count = 4,
                _ => ty = Some(Type::parse(word)?),
            }
        }
        let (ty, name) = (ty?, tokens.name()?.into());
        let mut size = count * ty.bytes();
        let align = Some(align.unwrap_or(size)).filter(|align| align.is_power_of_two())?;
        while tokens.eat("[") {
            let len = if tokens.peek()? == "]" { 0 } else { tokens.integer()? };
            size = size.checked_mul(len.try_into().ok()?)?;
            tokens.expect("]")?;
        }
        Some(Self { name, ty, align, size })
    }

    /// Places it behind `end`, and moves that on, unless it would then pass `limit`.
    pub(super) fn place(&self, end: &mut usize, limit: usize) -> Option<Range<usize>> {
        let start = end.checked_next_multiple_of(self.align)?;
        *end = start.checked_add(self.size).filter(|&end| end <= limit)?;
        Some(start..*end)
    }
}
