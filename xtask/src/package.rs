//! `cargo xtask check-package`: checks what the packages hold, and runs the programs of `tests/users`
//! outside the checkout, from the packages and from a git URL.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Command},
};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use crate::{
    candle,
    workspace::{self, cargo},
};

const CRATES: [&str; 5] =
    ["cuda-sys", "cuda-handles", "cuda-graph", "cuda-sim", "cuda-graph-candle"];
const USERS: [&str; 4] = ["sys", "handles", "graph", "candle"];
/// A word that starts so, or ends in `.md`, is taken for a file of the project.
const FOLDERS: [&str; 5] = ["benches/", "docs/", "examples/", "tests/", "xtask/"];
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Where a user's dependencies come from.
struct Origin {
    name: &'static str,
    /// What takes the place of each `path = ".."`.
    key: String,
    /// What the manifest ends with.
    patches: String,
}

fn packages(scratch: &Path) -> Result<Origin> {
    // The users build each package, so cargo need not.
    let package = "package --allow-dirty --no-verify --target-dir";
    let target = scratch.join("packaging");
    let members = CRATES.into_iter().filter(|&name| name != "cuda-graph-candle");
    workspace::run(cargo(package).arg(&target).args(members.flat_map(|name| ["--package", name])))?;
    // It is in another workspace, so its lock file would need `cuda-graph` in a registry.
    workspace::run(candle::cargo(package).arg(&target).arg("--exclude-lockfile"))?;
    let mut patches = String::from("\n[patch.crates-io]\n");
    for name in CRATES {
        let folder = format!("{name}-{VERSION}");
        let archive = target.join(format!("package/{folder}.crate"));
        workspace::run(Command::new("tar").arg("-xmf").arg(archive).current_dir(scratch))?;
        check_contents(&scratch.join(&folder))
            .with_context(|| format!("the package {name} is faulty"))?;
        patches += &format!("{name} = {{ path = {:?} }}\n", scratch.join(folder));
    }
    Ok(Origin { name: "packages", key: format!("version = \"{VERSION}\""), patches })
}

/// A package has the licenses and a README, and that and its rustdoc name no file that it lacks.
fn check_contents(package: &Path) -> Result<()> {
    let read = |file: &Path| {
        fs::read_to_string(package.join(file))
            .with_context(|| format!("cannot read {}", file.display()))
    };
    for license in ["LICENSE-APACHE", "LICENSE-MIT"] {
        let original = fs::read_to_string(workspace::root().join(license))?;
        ensure!(read(license.as_ref())? == original, "{license} differs from the repository's");
    }

    let mut texts = vec![(PathBuf::from("README.md"), read("README.md".as_ref())?)];
    for entry in WalkDir::new(package).sort_by_file_name() {
        let file = entry?.path().strip_prefix(package)?.to_owned();
        if file.extension().is_some_and(|extension| extension == "rs") {
            let source = read(&file)?;
            let lines = source.lines().map(str::trim_start);
            let docs = lines.filter(|line| line.starts_with("///") || line.starts_with("//!"));
            texts.push((file, Vec::from_iter(docs).join("\n")));
        }
    }
    let mut missing = String::new();
    for (file, text) in &texts {
        for name in named_files(text).filter(|name| !package.join(name).exists()) {
            missing += &format!("\n  {} names {name}", file.display());
        }
    }
    ensure!(missing.is_empty(), "its docs name files that it lacks:{missing}");
    Ok(())
}

fn named_files(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_alphanumeric() && !"_-./:".contains(c));
    words.map(|word| word.trim_end_matches(['.', ':'])).filter(|word| {
        let path = word.trim_start_matches("../");
        let is_file =
            path.ends_with(".md") || FOLDERS.iter().any(|folder| path.starts_with(folder));
        is_file && !word.contains("://")
    })
}

/// A new repository of the tracked files as they are now.
fn repository(scratch: &Path) -> Result<Origin> {
    let listed = Command::new("git").arg("ls-files").current_dir(workspace::root()).output()?;
    ensure!(listed.status.success(), "this is no git checkout");
    let repository = scratch.join("repository.git");
    workspace::run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository))?;
    let git = |args: &[&str]| {
        let mut command = Command::new("git");
        command
            .current_dir(workspace::root())
            .env("GIT_DIR", &repository)
            .env("GIT_WORK_TREE", ".");
        workspace::run(command.args(["-c", "user.name=xtask", "-c", "user.email="]).args(args))
    };
    let files = String::from_utf8(listed.stdout)?;
    git(&Vec::from_iter(["add", "--"].into_iter().chain(files.lines())))?;
    git(&["commit", "--quiet", "--no-gpg-sign", "--message", "check-package"])?;
    let key = format!("git = \"file://{}\"", repository.display());
    Ok(Origin { name: "git", key, patches: String::new() })
}

/// Returns the copy's folder.
fn copy_user(user: &str, origin: &Origin, scratch: &Path) -> Result<PathBuf> {
    let from = workspace::root().join("tests/users").join(user);
    let to = scratch.join(origin.name).join(user);
    fs::create_dir_all(to.join("src"))?;
    for file in fs::read_dir(from.join("src"))? {
        let file = file?;
        fs::copy(file.path(), to.join("src").join(file.file_name()))?;
    }
    let locked = if user == "candle" { &candle::folder() } else { workspace::root() };
    fs::copy(locked.join("Cargo.lock"), to.join("Cargo.lock"))?;

    let manifest = fs::read_to_string(from.join("Cargo.toml"))?;
    let mut parts = manifest.split("path = \"");
    let mut rewritten = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        rewritten += &origin.key;
        rewritten += part.split_once('"').context("a path has no end")?.1;
    }
    if user == "candle" {
        rewritten += &as_in_candles_tests()?;
    }
    fs::write(to.join("Cargo.toml"), rewritten + &origin.patches)?;
    Ok(to)
}

/// The tables that give candle the features and the profile that it has in our tests, so that it is built once.
fn as_in_candles_tests() -> Result<String> {
    let manifest = fs::read_to_string(candle::folder().join("Cargo.toml"))?;
    let manifest = manifest.replace("[dev-dependencies]", "[target.'cfg(all())'.dependencies]");
    let tables = manifest.split("\n[");
    let wanted =
        tables.filter(|table| table.starts_with("target.") || table.starts_with("profile.dev"));
    Ok(wanted.map(|table| format!("\n[{table}\n")).collect())
}

fn check(scratch: &Path) -> Result<()> {
    for origin in [packages(scratch)?, repository(scratch)?] {
        for user in USERS {
            println!("running the `{user}` user from {}", origin.name);
            let target =
                if user == "candle" { candle::target() } else { workspace::target().join("users") };
            workspace::run(
                cargo("run --target-dir")
                    .arg(target)
                    .current_dir(copy_user(user, &origin, scratch)?),
            )?;
        }
    }
    Ok(())
}

pub fn run() -> Result<()> {
    let scratch = env::temp_dir().join(format!("cuda-graph-users-{}", process::id()));
    fs::create_dir(&scratch).with_context(|| format!("cannot make {}", scratch.display()))?;
    let checked = check(&scratch);
    checked.and(fs::remove_dir_all(&scratch).map_err(Into::into))
}
