//! A kernel's `printf`. As with a GPU, the host's C library formats each value.

use std::{ffi::CString, num::NonZeroU8};

use super::fault::Faults;

/// What one conversion gives is cut off here.
const MAX_FIELD_BYTES: usize = 4096;

pub(super) trait Memory {
    /// An integer of `len` bytes.
    fn read(&mut self, address: u64, len: u64) -> Faults<u64>;

    fn string(&mut self, mut address: u64) -> Faults<CString> {
        let mut bytes = Vec::new();
        while let Some(byte) = NonZeroU8::new(self.read(address, 1)? as u8) {
            bytes.push(byte);
            address += 1;
        }
        Ok(bytes.into())
    }
}

/// Splits what follows a `%` into its flags, width and precision, whether it is of a long value, its letter, and the
/// text after it.
fn conversion(text: &[u8]) -> Option<(&[u8], bool, u8, &[u8])> {
    let count = |text: &[u8], set: &[u8]| text.iter().take_while(|byte| set.contains(byte)).count();
    let mut len = count(text, b"#0- +");
    len += count(&text[len..], b"0123456789");
    if text.get(len) == Some(&b'.') {
        len += 1 + count(&text[len + 1..], b"0123456789");
    }
    let (style, rest) = text.split_at(len);
    let (size, rest) = rest.split_at(count(rest, b"hlzjt"));
    let (&letter, rest) = rest.split_first().filter(|(it, _)| b"cdiouxXpaAeEfFgGs".contains(it))?;
    Some((style, size.iter().any(|&it| it != b'h'), letter, rest))
}

/// Gives the text, and how many arguments it took from the list at `args`.
pub(super) fn format(
    memory: &mut impl Memory,
    template: u64,
    mut args: u64,
) -> Faults<(Vec<u8>, u32)> {
    let (template, mut text, mut count) = (memory.string(template)?, Vec::new(), 0);
    let mut rest = template.as_bytes();
    while let Some((&byte, after)) = rest.split_first() {
        let Some((style, is_long, letter, after)) =
            (byte == b'%').then(|| conversion(after)).flatten()
        else {
            text.push(byte);
            rest = after.strip_prefix(b"%").filter(|_| byte == b'%').unwrap_or(after);
            continue;
        };
        let is_integer = b"diouxX".contains(&letter);
        let len = if letter == b'c' || is_integer && !is_long { 4 } else { 8 };
        let address = args.wrapping_add(len - 1) / len * len;
        let value = memory.read(address, len)?;
        (rest, args, count) = (after, address + len, count + 1);

        let size: &[u8] = if is_integer && is_long { b"ll" } else { b"" };
        let spec = [b"%", style, size, &[letter, 0]].concat();
        let string =
            if letter == b's' && value != 0 { memory.string(value)? } else { c"(null)".into() };
        let mut field = [0u8; MAX_FIELD_BYTES];
        let (to, room, spec) = (field.as_mut_ptr().cast(), field.len(), spec.as_ptr().cast());
        // SAFETY: the field has that much room, and `spec` is a C string of one conversion, which takes one value of
        // the type that is passed.
        let written = unsafe {
            match letter {
                b's' => libc::snprintf(to, room, spec, string.as_ptr()),
                b'p' => libc::snprintf(to, room, spec, value as usize),
                _ if len == 4 => libc::snprintf(to, room, spec, value as u32),
                _ if is_integer => libc::snprintf(to, room, spec, value),
                _ => libc::snprintf(to, room, spec, f64::from_bits(value)),
            }
        };
        text.extend(&field[..usize::try_from(written).unwrap_or(0).min(room - 1)]);
    }
    Ok((text, count))
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Memory for Vec<u8> {
        fn read(&mut self, address: u64, len: u64) -> Faults<u64> {
            let bytes = &self[address as usize..][..len as usize];
            Ok(bytes.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte)))
        }
    }

    #[test]
    fn each_argument_is_taken_at_its_alignment_and_formatted_as_in_c() {
        let words = [(-7i32).cast_unsigned().into(), 2.5f64.to_bits(), 1 << 40, 0x41_0000_00FF, 40];
        let mut memory = bytemuck::cast_slice::<u64, u8>(&words).to_vec();
        memory.extend(b"abc\0%4d|%-6.2f|%llu|%#x%c|%.2s|100%%|%n\n\0");
        let (text, count) = format(&mut memory, 44, 0).ok().unwrap();
        assert_eq!(
            (str::from_utf8(&text), count),
            (Ok("  -7|2.50  |1099511627776|0xffA|ab|100%|%n\n"), 6)
        );
    }
}
