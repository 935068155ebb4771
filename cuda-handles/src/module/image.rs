//! Checks that a cubin or fatbin lies within its bytes, since the driver takes no length.

pub(super) const ELF_MAGIC: &[u8] = b"\x7fELF\x02\x01";
const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();
/// ELF section types with no bytes in the file: `SHT_NOBITS`, and CUDA's global, local and shared
/// memory, reserved shared memory included.
const EMPTY_SECTIONS: [u64; 5] = [8, 0x7000_0007, 0x7000_0009, 0x7000_000A, 0x7000_0015];

/// The little-endian integer of `size` bytes at `offset`.
pub(super) fn field(image: &[u8], offset: u64, size: usize) -> Option<u64> {
    let bytes = image.get(usize::try_from(offset).ok()?..)?.get(..size)?;
    Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn elf_end(image: &[u8]) -> Option<u64> {
    let (segments, sections) = (field(image, 0x20, 8)?, field(image, 0x28, 8)?);
    let (stride, count) = (field(image, 0x3A, 2)?, field(image, 0x3C, 2)?);
    let segments_end = segments.checked_add(field(image, 0x36, 2)? * field(image, 0x38, 2)?)?;
    let mut end = segments_end.max(sections.checked_add(stride * count)?);
    if end > image.len() as u64 {
        return Some(end);
    }
    for section in (0..count).map(|index| sections + index * stride) {
        if !EMPTY_SECTIONS.contains(&field(image, section + 4, 4)?) {
            let (offset, size) = (field(image, section + 24, 8)?, field(image, section + 32, 8)?);
            end = end.max(offset.checked_add(size)?);
        }
    }
    Some(end)
}

pub(super) fn check(image: &[u8]) -> Result<(), String> {
    let (format, end) = if image.starts_with(ELF_MAGIC) {
        ("cubin", elf_end(image))
    } else if image.starts_with(FATBIN_MAGIC) {
        let sizes = field(image, 6, 2).zip(field(image, 8, 8));
        ("fatbin", sizes.and_then(|(header, body)| header.checked_add(body)))
    } else {
        return Err("the bytes are neither a cubin nor a fatbin; load PTX with `from_ptx`".into());
    };
    let len = image.len();
    match end {
        Some(end) if end <= len as u64 => Ok(()),
        Some(end) => Err(format!("the {format} is cut short: it has {len} of {end} bytes")),
        None => Err(format!("the {format} is cut short or damaged: it has {len} bytes")),
    }
}
