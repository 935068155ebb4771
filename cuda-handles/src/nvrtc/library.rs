//! One NVRTC library, and a compilation with it.
#![allow(unsafe_code)]

use std::{
    error::Error as _,
    ffi::{CStr, CString, c_char, c_int, c_void},
    path::{Path, PathBuf},
    ptr,
    sync::Mutex,
};

use cuda_sys::Version;
use libloading::Library;

use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        sync::lock,
    },
    module::instance_line,
};

type Program = *mut c_void;
type Text = *const c_char;
type Status = c_int;

const OUT_OF_MEMORY: Status = 1;
const INVALID_OPTION: Status = 5;
const BUILTIN_OPERATION_FAILURE: Status = 7;

macro_rules! functions {
    ($($field:ident = $name:ident($($type:ty),*);)*) => {
        /// With the signatures of `nvrtc.h`.
        #[derive(Debug)]
        struct Functions {
            $($field: unsafe extern "C" fn($($type),*) -> Status,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is NVRTC if it has these names, and outlives the result.
            unsafe fn of(library: &Library) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: the caller's promise.
                    $($field: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| concat!("it lacks ", stringify!($name)))?,)*
                })
            }
        }
    };
}

functions! {
    version = nvrtcVersion(*mut c_int, *mut c_int);
    architecture_count = nvrtcGetNumSupportedArchs(*mut c_int);
    architectures = nvrtcGetSupportedArchs(*mut c_int);
    create = nvrtcCreateProgram(*mut Program, Text, Text, c_int, *const Text, *const Text);
    destroy = nvrtcDestroyProgram(*mut Program);
    add_name = nvrtcAddNameExpression(Program, Text);
    symbol = nvrtcGetLoweredName(Program, Text, *mut Text);
    compile = nvrtcCompileProgram(Program, c_int, *const Text);
    log_size = nvrtcGetProgramLogSize(Program, *mut usize);
    log = nvrtcGetProgramLog(Program, *mut u8);
    ptx_size = nvrtcGetPTXSize(Program, *mut usize);
    ptx = nvrtcGetPTX(Program, *mut u8);
    cubin_size = nvrtcGetCUBINSize(Program, *mut usize);
    cubin = nvrtcGetCUBIN(Program, *mut u8);
}

/// An open NVRTC, which stays loaded until the process ends.
#[derive(Debug)]
pub struct Nvrtc {
    functions: Functions,
    pub(super) path: PathBuf,
    pub(super) version: Version,
    /// Compute capabilities, such as 90.
    pub(super) architectures: Vec<u32>,
    _libraries: [Library; 2],
}

/// What is compiled at once.
#[derive(Clone, Debug, Default)]
pub struct Unit {
    /// The name of its file, for messages.
    pub name: String,
    /// The source.
    pub text: String,
    /// The name and the text of each.
    pub headers: Vec<(String, String)>,
    /// As NVRTC takes them.
    pub options: Vec<String>,
    /// The names of the instances of templates that are wanted.
    pub instances: Vec<String>,
}

/// What a compilation is to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// Text with no terminator, which ends with the names of the unit's instances.
    Ptx,
    /// Machine code, for which the options must name an `sm_` architecture.
    Cubin,
}

/// What a compilation has given.
#[derive(Debug)]
pub struct Output {
    /// See [`Code`].
    pub code: Vec<u8>,
    /// The warnings.
    pub log: String,
}

fn check(status: Status, attempt: &str) -> Result<()> {
    let kind = match status {
        0 => return Ok(()),
        OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        INVALID_OPTION => ErrorKind::InvalidArgument,
        BUILTIN_OPERATION_FAILURE => ErrorKind::Unavailable,
        _ => ErrorKind::InvalidModule,
    };
    Err(Error::new(kind, format!("NVRTC {attempt} (status {status})")))
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text)
        .map_err(|_| Error::new(ErrorKind::InvalidArgument, format!("{text:?} holds a NUL")))
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<Vec<CString>> {
    texts.into_iter().map(|text| c_string(text)).collect()
}

fn pointers(texts: &[CString]) -> Vec<Text> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

/// A file's text without a byte-order mark, carriage returns and terminators. NVRTC would take
/// another NUL for its end.
fn source_text(name: &str, text: &str) -> Result<CString> {
    let text = crate::ptx::trimmed(text).replace("\r\n", "\n");
    CString::new(&*text).map_err(|error| {
        let line = 1 + text[..error.nul_position()].matches('\n').count();
        Error::new(ErrorKind::InvalidArgument, format!("line {line} of `{name}` holds a NUL"))
            .advising("remove it, or convert the text to UTF-8 if it is UTF-16")
    })
}

/// The file from which a library that has `function` was loaded.
#[cfg(unix)]
fn file_of(function: *const c_void) -> Option<PathBuf> {
    use std::{ffi::OsStr, mem::MaybeUninit, os::unix::ffi::OsStrExt};
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: any address can be asked about. The struct is valid as zeros, and its name is null or
    // a C string.
    unsafe {
        libc::dladdr(function, info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        (!name.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).into())
    }
}

#[cfg(not(unix))]
fn file_of(_: *const c_void) -> Option<PathBuf> {
    None
}

impl Nvrtc {
    /// Opens the library at `path` once, or says why it cannot. The system's loader looks for one
    /// that has no folder.
    ///
    /// # Safety
    /// If the library exists, it is NVRTC.
    pub unsafe fn open(path: &Path) -> Result<&'static Self, String> {
        static OPEN: Mutex<Vec<(PathBuf, &Nvrtc)>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some((_, nvrtc)) = open.iter().find(|(known, _)| known == path) {
            return Ok(nvrtc);
        }
        // SAFETY: the caller's promise.
        let nvrtc = Box::leak(Box::new(unsafe { Self::load(path) }?));
        open.push((path.into(), nvrtc));
        Ok(nvrtc)
    }

    /// # Safety
    /// As for [`open`](Self::open).
    unsafe fn load(path: &Path) -> Result<Self, String> {
        // SAFETY: the caller vouches for the library, and so for the one that comes with it.
        let load = |path: &Path| unsafe { Library::new(path) };
        let library = load(path).map_err(|error| error.source().unwrap_or(&error).to_string())?;
        // SAFETY: the caller's promise, and the result holds the library.
        let functions = unsafe { Functions::of(&library) }?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the places are valid, and the list has the length that NVRTC asks for.
        let architectures = unsafe {
            (functions.version)(&mut major, &mut minor);
            (functions.architecture_count)(&mut count);
            let mut list = vec![0u32; count.unsigned_abs() as usize];
            (functions.architectures)(list.as_mut_ptr().cast());
            list
        };
        let is_bare = path.parent() == Some(Path::new(""));
        let found = is_bare.then(|| file_of(functions.version as *const c_void)).flatten();
        let path = found.unwrap_or_else(|| path.into());

        // NVRTC opens this by its bare name, and so does not find the one beside it unless that is
        // loaded already.
        let name = match cfg!(windows) {
            true => format!("nvrtc-builtins64_{major}{minor}.dll"),
            false => format!("libnvrtc-builtins.so.{major}.{minor}"),
        };
        let real = path.canonicalize().unwrap_or_else(|_| path.clone());
        let places = [path.with_file_name(&name), real.with_file_name(&name), (&name).into()];
        let builtins = (places.iter().find_map(|place| load(place).ok()))
            .ok_or_else(|| format!("it needs {name} beside it"))?;
        let version = Version::from_raw(major * 1000 + minor * 10);
        Ok(Self { functions, path, version, architectures, _libraries: [library, builtins] })
    }

    /// The version of CUDA that it belongs to.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Compiles `unit` with its options and no others. An error has the compiler's messages.
    pub fn compile(&self, unit: &Unit, code: Code) -> Result<Output> {
        let (name, text) = (c_string(&unit.name)?, source_text(&unit.name, &unit.text)?);
        let names = c_strings(unit.headers.iter().map(|(name, _)| name))?;
        let headers = unit.headers.iter().map(|(name, text)| source_text(name, text));
        let headers = headers.collect::<Result<Vec<_>>>()?;
        let (options, instances) = (c_strings(&unit.options)?, c_strings(&unit.instances)?);
        let (call, mut program) = (&self.functions, ptr::null_mut());
        let (names, headers, options) = (pointers(&names), pointers(&headers), pointers(&options));
        let count = |list: &[Text]| c_int::try_from(list.len()).unwrap_or(c_int::MAX);

        // SAFETY: each list has at least its count of C strings, all of which outlive the program.
        // That is alive from `create` to the guard's drop, and so is each symbol. Each buffer has
        // the size that NVRTC asks for.
        unsafe {
            let (text, name, len) = (text.as_ptr(), name.as_ptr(), count(&names));
            let created =
                (call.create)(&mut program, text, name, len, headers.as_ptr(), names.as_ptr());
            check(created, "refuses the source")?;
            let program = scopeguard::guard(program, |mut it| _ = (call.destroy)(&mut it));
            let read =
                |size: unsafe extern "C" fn(Program, *mut usize) -> Status,
                 get: unsafe extern "C" fn(Program, *mut u8) -> Status| {
                    let mut len = 0;
                    check(size(*program, &mut len), "withholds its output")?;
                    let mut bytes = vec![0; len];
                    check(
                        if len > 0 { get(*program, bytes.as_mut_ptr()) } else { 0 },
                        "withholds its output",
                    )?;
                    Ok::<_, Error>(bytes)
                };
            for name in &instances {
                check((call.add_name)(*program, name.as_ptr()), "refuses the name of an instance")?;
            }
            let status = (call.compile)(*program, count(&options), options.as_ptr());
            let log = read(call.log_size, call.log)?;
            let log = String::from_utf8_lossy(&log).trim_end_matches('\0').trim().to_owned();
            if let Err(error) = check(status, "") {
                // A remedy may follow.
                let log = log.trim_end_matches('.');
                return Err(Error::new(
                    error.kind(),
                    format!("NVRTC {} says:\n{log}", self.version),
                ));
            }
            if code == Code::Cubin {
                return Ok(Output { code: read(call.cubin_size, call.cubin)?, log });
            }
            let mut code = read(call.ptx_size, call.ptx)?;
            code.pop_if(|last| *last == 0);
            if code.is_empty() {
                return Err(Error::new(
                    ErrorKind::InvalidArgument,
                    "with these options NVRTC gives no PTX",
                )
                .advising("leave out those that ask for another output, such as `-dlto`"));
            }
            for (name, given) in instances.iter().zip(&unit.instances) {
                let mut symbol = ptr::null();
                check((call.symbol)(*program, name.as_ptr(), &mut symbol), "has lost an instance")?;
                code.extend(
                    instance_line(&CStr::from_ptr(symbol).to_string_lossy(), given).bytes(),
                );
            }
            Ok(Output { code, log })
        }
    }
}
