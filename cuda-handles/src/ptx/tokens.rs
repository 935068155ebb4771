//! Splits PTX into words, strings and single marks. A dot starts a word, so `ld.global.nc` is
//! three.

/// Each token is a slice of the text, which also tells where it lies.
#[derive(Clone)]
pub(super) struct Tokens<'a> {
    pub(super) rest: &'a str,
}

fn is_of_word(byte: u8) -> bool {
    matches!(byte, b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$' | b'%')
}

/// Whether it can name a register, a variable, a function or a label.
pub(super) fn is_name(token: &str) -> bool {
    token.as_bytes().first().is_some_and(|&byte| is_of_word(byte) && !byte.is_ascii_digit())
}

/// Where in `text` a token of it starts.
pub(super) fn offset(text: &str, token: &str) -> usize {
    token.as_ptr().addr() - text.as_ptr().addr()
}

/// The length of the word that `text` starts with, such as `%r1` or `.L2::128B`.
fn word_len(text: &[u8]) -> usize {
    let mut len = 1;
    loop {
        match text[len..] {
            [byte, ..] if is_of_word(byte) => len += 1,
            [b':', b':', ..] => len += 2,
            _ => return len,
        }
    }
}

impl<'a> Tokens<'a> {
    /// Takes the next token if it is this one.
    pub(super) fn take(&mut self, token: &str) -> bool {
        let mut after = self.clone();
        (after.next() == Some(token)).then(|| *self = after).is_some()
    }

    /// Takes a decimal number. A leading zero would make it an octal one.
    pub(super) fn number(&mut self) -> Option<u32> {
        self.next().filter(|it| *it == "0" || !it.starts_with('0'))?.parse().ok()
    }

    /// Takes all up to `end`, which it returns, and gives each token before that to `visit`.
    pub(super) fn until(&mut self, end: &str, mut visit: impl FnMut(&'a str)) -> Option<&'a str> {
        loop {
            match self.next()? {
                token if token == end => return Some(token),
                token => visit(token),
            }
        }
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    /// A comment or a string that does not end is the last token, and is valid nowhere.
    fn next(&mut self) -> Option<&'a str> {
        loop {
            let text = self.rest.trim_ascii_start();
            let len = match *text.as_bytes() {
                [byte, ..] if byte == b'.' || is_of_word(byte) => word_len(text.as_bytes()),
                [b'/', b'/', ..] => {
                    self.rest = text.split_once('\n').map_or("", |(_, rest)| rest);
                    continue;
                }
                [b'/', b'*', ..] => match text[2..].split_once("*/") {
                    Some((_, rest)) => {
                        self.rest = rest;
                        continue;
                    }
                    None => text.len(),
                },
                [b'"', ..] => text[1..].find('"').map_or(text.len(), |end| end + 2),
                _ => text.chars().next()?.len_utf8(),
            };
            let token;
            (token, self.rest) = text.split_at(len);
            return Some(token);
        }
    }
}
