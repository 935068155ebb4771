//! Reads and checks the header of one safetensors file.

use std::{collections::BTreeMap, fmt, ops::Range};

use cuda_handles::Result;
use serde::{
    Deserialize, Deserializer,
    de::{Error as _, MapAccess, Visitor},
};

use super::{bad_file, dtype::Dtype};
use crate::strided::host::SourceFile;

/// The format's own limit.
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A file starts with the length of its header, in this many bytes.
pub(super) const PREFIX_BYTES: usize = 8;
const METADATA: &str = "__metadata__";

const TRUNCATED: &str = "download or copy it again, or wait until it has been written";
const DAMAGED: &str = "it is damaged or is no safetensors file, so download or export it again";

/// What a header says of a tensor.
#[derive(Deserialize)]
pub(super) struct Entry {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    data_offsets: (usize, usize),
}

#[derive(Default)]
pub(super) struct Header {
    /// By name.
    pub(super) entries: Vec<(String, Entry)>,
    pub(super) metadata: BTreeMap<String, String>,
}

impl Entry {
    /// Where its bytes lie, given where the file's data starts.
    pub(super) fn bytes(&self, data: usize) -> Range<usize> {
        data + self.data_offsets.0..data + self.data_offsets.1
    }

    /// Why its offsets do not fit its type and shape.
    fn misfit(&self) -> Option<String> {
        let Self { dtype, shape, data_offsets: (start, end) } = self;
        let Some(bits) = dtype.bits() else {
            return (start > end).then(|| format!("its bytes {start}..{end} run backwards"));
        };
        match shape.iter().try_fold(bits, |bits, &len| bits.checked_mul(len)) {
            None => Some(format!("the size of {shape:?} elements of {dtype} overflows")),
            Some(bits) if bits % 8 != 0 || Some(bits / 8) != end.checked_sub(*start) => {
                let bytes = bits as f64 / 8.0;
                Some(format!(
                    "{shape:?} elements of {dtype} take {bytes} bytes, and it has {start}..{end}"
                ))
            }
            Some(_) => None,
        }
    }
}

impl Header {
    /// Also returns where the data starts. `head` is the file's first bytes.
    pub(super) fn read(file: &SourceFile, head: &[u8]) -> Result<(Self, usize)> {
        let len = file.len();
        let Some(&prefix) = head.first_chunk::<PREFIX_BYTES>() else {
            let cause = format!("it has {len} bytes, and the header's length alone takes 8");
            return Err(bad_file(cause).advising(TRUNCATED));
        };
        let (size, room) = (u64::from_le_bytes(prefix), len - PREFIX_BYTES as u64);
        if size > MAX_HEADER_BYTES {
            let cause = format!(
                "its header would take {size} bytes, where {room} are left and the limit is {MAX_HEADER_BYTES}"
            );
            return Err(bad_file(cause).advising(DAMAGED));
        } else if size > room {
            let cause = format!("it is truncated to {room} of the {size} bytes of its header");
            return Err(bad_file(cause).advising(TRUNCATED));
        }
        let mut text = vec![0; size as usize];
        file.read_at(PREFIX_BYTES as u64, &mut text)?;
        let mut header: Self = serde_json::from_slice(&text)
            .map_err(|e| bad_file(format!("its header is malformed: {e}")).advising(DAMAGED))?;

        header.entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        if let Some([(name, _), _]) = header.entries.windows(2).find(|two| two[0].0 == two[1].0) {
            return Err(bad_file(format!("its header has tensor `{name}` twice")).advising(DAMAGED));
        }
        let data = PREFIX_BYTES + text.len();
        header.check_offsets(usize::try_from(len).map_err(bad_file)? - data)?;
        Ok((header, data))
    }

    /// Refuses tensors that do not fill `len` bytes exactly, one after another.
    fn check_offsets(&self, len: usize) -> Result<()> {
        let mut in_order = Vec::from_iter(&self.entries);
        in_order.sort_by_key(|(_, entry)| entry.data_offsets);
        let mut next = 0;
        for (name, entry) in in_order {
            let (start, end) = entry.data_offsets;
            let (cause, remedy) = if let Some(cause) = entry.misfit() {
                (cause, DAMAGED)
            } else if start != next {
                (format!("it starts at byte {start}, and the one before ends at {next}"), DAMAGED)
            } else if end > len {
                let cause =
                    format!("it ends at byte {end}, and the file is truncated to {len} of data");
                (cause, TRUNCATED)
            } else {
                next = end;
                continue;
            };
            return Err(bad_file(format!("for tensor `{name}`, {cause}")).advising(remedy));
        }
        if next < len {
            let cause = format!("its tensors take {next} bytes, and it has {len} of data");
            return Err(bad_file(cause).advising(DAMAGED));
        }
        Ok(())
    }
}

/// By hand, since a map would hide a name that comes twice, and an error would not say in which entry it is.
impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            let malformed = |e| A::Error::custom(format!("its entry `{name}` is malformed: {e}"));
            if name == METADATA {
                let metadata: Option<_> = map.next_value().map_err(malformed)?;
                self.metadata = metadata.unwrap_or_default();
            } else {
                let entry = map.next_value().map_err(malformed)?;
                self.entries.push((name, entry));
            }
        }
        Ok(self)
    }
}
