//! Splits PTX into names, numbers, strings and marks. A dot starts a new name, so `ld.global.u32` is three.

use std::ops::Range;

use super::number::Literal;

#[derive(Clone)]
pub(super) struct Tokens<'a> {
    /// From the start of the module, so that positions are the module's.
    text: &'a str,
    position: usize,
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$'
}

pub(super) fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c))
}

/// The length of the token that `rest` starts with.
fn token_len(rest: &str) -> usize {
    let bytes = rest.as_bytes();
    let run = |goes_on: &dyn Fn(usize) -> bool| {
        (1..bytes.len()).find(|&at| !goes_on(at)).unwrap_or(bytes.len())
    };
    match bytes[0] {
        b'"' => rest[1..].find('"').map_or(rest.len(), |end| end + 2),
        b'0'..=b'9' => {
            let is_decimal = !bytes.get(1).is_some_and(|byte| b"xXfFdD".contains(byte));
            run(&|at| match bytes[at] {
                b'+' | b'-' => is_decimal && b"eE".contains(&bytes[at - 1]),
                byte => is_in_name(byte) || byte == b'.',
            })
        }
        b'.' => run(&|at| is_in_name(bytes[at]) || bytes[at] == b':'),
        first if is_in_name(first) || first == b'%' => run(&|at| is_in_name(bytes[at])),
        _ => rest.chars().next().map_or(0, char::len_utf8),
    }
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a str, range: Range<usize>) -> Self {
        Self { text: &text[..range.end], position: range.start }
    }

    /// Where the next token starts.
    pub(super) fn position(&mut self) -> usize {
        loop {
            let rest = self.text[self.position..].trim_start();
            self.position = self.text.len() - rest.len();
            match rest.as_bytes() {
                [b'/', b'/', ..] => self.skip_line(),
                [b'/', b'*', ..] => {
                    self.position += rest[2..].find("*/").map_or(rest.len(), |end| end + 4)
                }
                _ => return self.position,
            }
        }
    }

    pub(super) fn skip_line(&mut self) {
        let rest = &self.text[self.position..];
        self.position += rest.find('\n').unwrap_or(rest.len());
    }

    pub(super) fn peek(&self) -> Option<&'a str> {
        self.clone().next()
    }

    pub(super) fn next_if(&mut self, is_wanted: impl FnOnce(&str) -> bool) -> Option<&'a str> {
        self.peek().filter(|token| is_wanted(token)).and_then(|_| self.next())
    }

    /// Takes the next token if it is this one.
    pub(super) fn eat(&mut self, token: &str) -> bool {
        self.next_if(|next| next == token).is_some()
    }

    pub(super) fn expect(&mut self, token: &str) -> Option<()> {
        self.eat(token).then_some(())
    }

    pub(super) fn name(&mut self) -> Option<&'a str> {
        self.next_if(is_name)
    }

    pub(super) fn literal(&mut self) -> Option<Literal> {
        let is_negative = self.eat("-");
        let literal = Literal::parse(self.peek()?)?;
        self.next();
        Some(if is_negative { literal.negated() } else { literal })
    }

    pub(super) fn integer(&mut self) -> Option<u64> {
        match self.literal()? {
            Literal::Integer(value) => Some(value),
            _ => None,
        }
    }

    /// The `+4`, `+-4` or `-4` that may follow an address.
    pub(super) fn displacement(&mut self) -> Option<u64> {
        if self.eat("+") || self.peek() == Some("-") { self.integer() } else { Some(0) }
    }

    /// Items with commas between them, and the mark that ends them.
    pub(super) fn list<T>(
        &mut self,
        end: &str,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Some(items)
    }

    /// Passes the next semicolon, and gives what came before it.
    pub(super) fn through_semicolon(&mut self) -> Range<usize> {
        let start = self.position();
        let end = self.find(|&token| token == ";").map_or(self.text.len(), |_| self.position - 1);
        start..end
    }

    /// Passes the brace that closes one that was just taken, and gives what lies between them.
    pub(super) fn through_brace(&mut self) -> Option<Range<usize>> {
        let (start, mut depth) = (self.position, 1usize);
        while depth > 0 {
            match self.next()? {
                "{" => depth += 1,
                "}" => depth -= 1,
                _ => {}
            }
        }
        Some(start..self.position - 1)
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let rest = Some(&self.text[self.position()..]).filter(|rest| !rest.is_empty())?;
        let len = token_len(rest);
        self.position += len;
        Some(&rest[..len])
    }
}
