//! Where toolkits and NVIDIA's Python wheels keep NVRTC and its headers, and which NVRTC fits a
//! driver and a device.
#![allow(unsafe_code)]

use std::{
    collections::HashSet,
    env, fs,
    path::{self, Path, PathBuf},
};

use cuda_sys::Version;

use super::Nvrtc;
use crate::base::error::{Error, ErrorKind, Result};

/// The folders in a toolkit or in a Python environment that can have the library. A `*` ends a
/// prefix.
const TOOLKIT: [&str; 7] = ["", "lib64", "lib", "bin", "bin/x64", "Library/bin", "targets/*/lib"];
/// The folders there that can have wheels.
const PACKAGES: [&str; 5] = [
    "",
    "lib/python*/site-packages",
    "lib64/python*/site-packages",
    "lib/python*/dist-packages",
    "Lib/site-packages",
];
/// The wheels of CUDA 12 have a folder each, and later ones share one.
const WHEELS: [&str; 4] =
    ["nvidia/cu1*/lib", "nvidia/cu1*/bin/x86_64", "nvidia/cuda_nvrtc/lib", "nvidia/cuda_nvrtc/bin"];

const LIBRARY: &str = if cfg!(windows) { "nvrtc64_*" } else { "libnvrtc.so.*" };
/// For the system's loader, which also knows the program's own folders.
const BARE_NAMES: [&str; 2] = match cfg!(windows) {
    true => ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"],
    false => ["libnvrtc.so.13", "libnvrtc.so.12"],
};

/// What exists of `pattern` under `root`. Of several, the last by name comes first, since that is
/// often the newest.
fn matches(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let step = |paths: Vec<PathBuf>, part: &str| {
        let within = |folder: &PathBuf| {
            let Some(prefix) = part.strip_suffix('*') else { return vec![folder.join(part)] };
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let fitting = entries.filter(|it| it.file_name().to_string_lossy().starts_with(prefix));
            let mut paths = Vec::from_iter(fitting.map(|it| it.path()));
            paths.sort_unstable_by(|a, b| b.cmp(a));
            paths
        };
        paths.iter().flat_map(within).filter(|path| path.exists()).collect()
    };
    pattern.split_terminator('/').fold(vec![root.into()], step)
}

/// The libraries at `place`, which is one itself, its folder, a toolkit, a Python environment or a
/// folder of wheels.
fn libraries_at(place: &Path) -> Vec<PathBuf> {
    let Ok(place) = path::absolute(place) else { return Vec::new() };
    if place.is_file() {
        return vec![place];
    }
    let packages = PACKAGES.iter().flat_map(|pattern| matches(&place, pattern));
    let wheels =
        packages.flat_map(|folder| WHEELS.map(|pattern| matches(&folder, pattern))).flatten();
    let folders = TOOLKIT.iter().flat_map(|pattern| matches(&place, pattern)).chain(wheels);
    let libraries = folders.flat_map(|folder| matches(&folder, LIBRARY));
    libraries.filter(|path| !path.to_string_lossy().ends_with(".alt.dll")).collect()
}

/// An empty entry would stand for the current folder, which nobody has vouched for.
fn listed_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
}

/// All that may be NVRTC, in the order of preference.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let loader = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };
    let variables = [
        "NVRTC_PATH",
        "CUDA_HOME",
        "CUDA_PATH",
        "VIRTUAL_ENV",
        "CONDA_PREFIX",
        "PYTHONPATH",
        loader,
    ];
    let chosen = variables.into_iter().flat_map(listed_in);

    let mut usual = Vec::new();
    if cfg!(unix) {
        usual.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
        usual.extend(matches(Path::new("/usr/local"), "cuda-*"));
        usual.extend(env::home_dir().map(|home| home.join(".local")));
    }
    for folder in listed_in("PATH").into_iter().filter(|folder| folder.is_absolute()) {
        if ["python3", "python.exe", "nvcc"].iter().any(|name| folder.join(name).exists()) {
            let is_root = !folder.ends_with("bin") && !folder.ends_with("Scripts");
            usual.extend(if is_root { Some(folder) } else { folder.parent().map(Into::into) });
        }
    }
    // Where pip installs for the system's own Python.
    usual.extend(cfg!(unix).then(|| "/usr/local".into()));

    let libraries = |place: PathBuf| libraries_at(&place);
    let bare = BARE_NAMES.map(PathBuf::from);
    chosen.flat_map(libraries).chain(bare).chain(usual.into_iter().flat_map(libraries))
}

/// The command that installs an NVRTC that fits, with the headers of the runtime.
fn pip_command(driver: Version, capability: u32) -> String {
    const OLDEST_FOR_13: u32 = 75;
    let version = if capability < OLDEST_FOR_13 { driver.min(Version::new(12, 9)) } else { driver };
    let suffix = if version < Version::new(13, 0) { "-cu12" } else { "" };
    format!(
        "pip install \"nvidia-cuda-nvrtc{suffix}=={version}.*\" \"nvidia-cuda-runtime{suffix}=={version}.*\""
    )
}

impl Nvrtc {
    /// The first NVRTC whose PTX this driver can read and which can compile for a device of this
    /// compute capability, such as 90. With a `place`, only those there count.
    ///
    /// # Safety
    /// If `place` is a library, or has some that are named as NVRTC is, they are NVRTC.
    pub unsafe fn find(
        place: Option<&Path>,
        driver: Version,
        capability: u32,
    ) -> Result<&'static Self> {
        let candidates: Box<dyn Iterator<Item = PathBuf>> = match place {
            Some(place) => Box::new(libraries_at(place).into_iter()),
            None => Box::new(candidates()),
        };
        let (mut seen, mut unfit) = (HashSet::new(), String::new());
        for path in candidates {
            let mut is_new = |path: &Path| seen.insert(path.canonicalize().unwrap_or(path.into()));
            // SAFETY: the caller's promise. Otherwise the environment vouches for it, as it does
            // for the driver.
            let (path, why) = match unsafe { Self::open(&path) } {
                Ok(it) if it.version > driver => (
                    &it.path,
                    format!("it is NVRTC {}, whose PTX this driver cannot read", it.version),
                ),
                Ok(it) if it.architecture_for(capability).is_none() => (
                    &it.path,
                    format!("it is NVRTC {}, which cannot compile for sm_{capability}", it.version),
                ),
                Ok(it) => return Ok(it),
                Err(why) if path.is_absolute() => (&path, why),
                Err(_) => continue,
            };
            if is_new(path) {
                unfit += &format!("; `{}` does not serve: {why}", path.display());
            }
        }
        let (at, remedy) = match place {
            Some(place) => {
                (format!("at `{}`", place.display()), "and give its place to `Source::nvrtc`")
            }
            None => (
                "in a CUDA toolkit, on the loader's path or in a Python environment".into(),
                "and if it is still not found, set NVRTC_PATH to its folder",
            ),
        };
        let pip = pip_command(driver, capability);
        let cause = format!(
            "there is no NVRTC for a driver of CUDA {driver} {at}{unfit}; \
            install a toolkit of CUDA {driver} or earlier, or run `{pip}`, {remedy}"
        );
        Err(Error::new(ErrorKind::Unavailable, cause))
    }

    /// The newest architecture that it knows whose PTX runs on a device of this compute capability.
    pub fn architecture_for(&self, capability: u32) -> Option<u32> {
        self.architectures.iter().copied().filter(|&it| it <= capability).max()
    }

    /// The folders of the CUDA headers that were installed with it.
    pub fn include_folders(&self) -> Vec<PathBuf> {
        let real = self.path.canonicalize().unwrap_or_default();
        let roots =
            [&self.path, &real].into_iter().flat_map(|path| path.ancestors().skip(2).take(2));
        for root in roots {
            let layouts: [&[&str]; 2] = [
                &["include", "include/cccl"],
                &["cuda_runtime/include", "cuda_cccl/include", "cuda_nvcc/include"],
            ];
            if let Some(layout) =
                layouts.iter().find(|it| root.join(it[0]).join("cuda_fp16.h").exists())
            {
                return layout.iter().flat_map(|folder| matches(root, folder)).collect();
            }
        }
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, process};

    use cuda_sys::Version;

    use super::{BARE_NAMES, libraries_at, pip_command};

    #[test]
    fn a_library_is_found_in_each_layout_and_a_stub_is_not() {
        let scratch = env::temp_dir().join(format!("nvrtc-layouts-{}", process::id()));
        let cases = [
            ("", true),
            ("lib64", true),
            ("targets/sbsa-linux/lib", true),
            ("nvidia/cu13/lib", true),
            ("lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib", true),
            ("lib/python3.11/dist-packages/nvidia/cu13/lib", true),
            ("Lib/site-packages/nvidia/cu13/bin/x86_64", true),
            ("lib64/stubs", false),
        ];
        for (index, (folder, is_found)) in cases.into_iter().enumerate() {
            let root = scratch.join(format!("é {index}"));
            let library = root.join(folder).join(BARE_NAMES[0]);
            fs::create_dir_all(root.join(folder)).unwrap();
            fs::write(&library, "").unwrap();
            assert_eq!(libraries_at(&root), Vec::from_iter(is_found.then(|| library.clone())));
            assert_eq!(libraries_at(&library), [library]);
        }
        fs::remove_dir_all(scratch).unwrap();
    }

    #[test]
    fn the_advised_wheel_fits_the_driver_and_the_device() {
        assert!(pip_command(Version::new(12, 4), 90).contains("nvrtc-cu12==12.4.*"));
        assert!(pip_command(Version::new(13, 0), 90).contains("nvrtc==13.0.*"));
        assert!(pip_command(Version::new(13, 0), 70).contains("nvrtc-cu12==12.9.*"));
    }
}
