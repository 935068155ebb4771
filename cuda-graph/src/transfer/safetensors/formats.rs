//! Tells a file's format from its first bytes, since names lie and those of a cache's blobs say nothing.

use std::{ffi::OsStr, path::Path};

use cuda_handles::Error;

use super::{
    bad_file,
    header::{MAX_HEADER_BYTES, PREFIX_BYTES},
};

/// This much of a file tells its format.
pub(super) const HEAD_BYTES: usize = 512;

pub(super) enum Format {
    /// Or nothing that is known, which the header's checks then refuse.
    Safetensors,
    Json,
    Foreign(Foreign),
}

/// What people mistake for a safetensors file.
#[derive(Clone, Copy)]
pub(super) struct Foreign {
    pub(super) name: &'static str,
    pub(super) remedy: &'static str,
}

pub(super) const PYTORCH: Foreign = Foreign {
    name: "a PyTorch checkpoint",
    remedy: "use the model's .safetensors files, or convert it in Python with `torch.load` and \
             `safetensors.torch.save_file`",
};
const GGUF: Foreign = Foreign {
    name: "a GGUF file",
    remedy: "use the .safetensors files of the model that it was made from",
};
const NUMPY: Foreign = Foreign {
    name: "a NumPy file",
    remedy: "convert it in Python with `numpy.load` and `safetensors.numpy.save_file`",
};
const ONNX: Foreign = Foreign {
    name: "an ONNX model",
    remedy: "use the model's .safetensors files, or write its initializers in Python with \
             `safetensors.numpy.save_file`",
};
const HDF5: Foreign = Foreign {
    name: "an HDF5 file, as Keras writes",
    remedy: "use the model's .safetensors files, or convert it in Python with `h5py` and \
             `safetensors.numpy.save_file`",
};
const ARCHIVE: Foreign = Foreign { name: "a compressed archive", remedy: "unpack it first" };
const LFS_POINTER: Foreign = Foreign {
    name: "a Git LFS pointer",
    remedy: "run `git lfs install` and `git lfs pull` in its repository to get the file itself",
};
const WEB_PAGE: Foreign = Foreign {
    name: "an HTML or XML page",
    remedy: "a server sent it instead of the file, so download that again, from a `resolve` address \
             rather than a `blob` one, and with a token if the model is gated",
};
const TEXT: Foreign = Foreign {
    name: "plain text",
    remedy: "read it, as it may be a server's error message, and download the model again",
};
const ZEROS: Foreign = Foreign {
    name: "a file that starts with zeros",
    remedy: "its download or copy has not finished, so wait for that or start it again",
};

impl Foreign {
    /// Going by a name alone, to say what a folder or an index has instead of safetensors files.
    pub(super) fn of_name(path: &Path) -> Option<Self> {
        match path.extension().and_then(OsStr::to_str)? {
            "bin" | "pt" | "pth" | "ckpt" => Some(PYTORCH),
            "gguf" => Some(GGUF),
            "npy" | "npz" => Some(NUMPY),
            "onnx" => Some(ONNX),
            "h5" | "hdf5" => Some(HDF5),
            _ => None,
        }
    }

    pub(super) fn refusal(self) -> Error {
        bad_file(format!("it is {}, not a safetensors file", self.name)).advising(self.remedy)
    }
}

/// Without the byte-order mark that some editors put before UTF-8.
pub(super) fn unmarked(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

impl Format {
    pub(super) fn of(head: &[u8]) -> Self {
        // A header's length can look like any short signature, so this comes first.
        if let Some((&prefix, [b'{' | b' ' | b'\t' | b'\r' | b'\n', ..])) =
            head.split_first_chunk::<PREFIX_BYTES>()
            && u64::from_le_bytes(prefix) <= MAX_HEADER_BYTES
        {
            return Self::Safetensors;
        }
        let has = |part: &[u8]| head.windows(part.len()).any(|window| window == part);
        Self::Foreign(match head {
            [b'P', b'K', 3, 4, ..] if has(b".pkl") => PYTORCH,
            [b'P', b'K', 3, 4, ..] if has(b".npy") => NUMPY,
            [b'P', b'K', 3, 4, ..] | [0x1f, 0x8b, 8, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => ARCHIVE,
            [b'G', b'G', b'U', b'F', ..] => GGUF,
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => NUMPY,
            [0x89, b'H', b'D', b'F', ..] => HDF5,
            // A pickle starts with its protocol, and an ONNX model with its version and another field's tag.
            [0x80, 2..=5, 0x20..=0xff, ..] => PYTORCH,
            [0x08, 1..=0x1f, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => ONNX,
            [0, 0, 0, 0, 0, 0, 0, 0, 0, ..] => ZEROS,
            _ => return Self::of_text(head),
        })
    }

    fn of_text(head: &[u8]) -> Self {
        let is_binary = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
        // JSON in UTF-16, as Windows PowerShell writes it.
        if head.starts_with(b"\xff\xfe{\0") {
            return Self::Foreign(Foreign { name: "JSON in UTF-16", remedy: "save it as UTF-8" });
        } else if head.iter().any(is_binary) {
            return Self::Safetensors;
        }
        match unmarked(head).trim_ascii_start() {
            [b'{', ..] => Self::Json,
            [b'<', ..] => Self::Foreign(WEB_PAGE),
            text if text.starts_with(b"version https://git-lfs") => Self::Foreign(LFS_POINTER),
            [first, ..] if first.is_ascii() => Self::Foreign(TEXT),
            _ => Self::Safetensors,
        }
    }
}
