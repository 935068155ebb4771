//! Makes a test of each page's Rust blocks.
//!
//! A page's first block is a program, and its later blocks go before the `Ok(())` that ends its `main`.
//! A page whose program is marked `no_run` needs a GPU.

use std::{env, fs, path::Path};

/// `cuda-graph-candle` tests this one, because candle cannot be in this workspace.
const ELSEWHERE: &str = "candle.md";

fn test_of(page: &Path) -> Option<String> {
    let text = fs::read_to_string(page).unwrap().replace('\r', "");
    let fenced = text.split("```").skip(1).step_by(2);
    let mut blocks = fenced.filter_map(|block| block.strip_prefix("rust")?.split_once('\n'));
    let (marks, program) = blocks.next()?;
    let (start, end) = program.rsplit_once("    Ok(())\n").expect("a program ends with `Ok(())`");
    let rest = String::from_iter(blocks.map(|(_, block)| block));
    let program = [start, &rest, "Ok(())", end].concat();

    let program =
        program.replace("= Context::new(0)", "= Context::with_driver(&crate::driver(), 0)");
    let name = page.file_stem()?.to_str()?.to_lowercase().replace('-', "_");
    let ignore = if marks == ",no_run" { "#[ignore = \"needs a GPU\"]" } else { "" };
    Some(format!(
        "mod page_{name} {{\n{program}\n#[test] {ignore} fn runs() {{ crate::run(main) }}\n}}\n"
    ))
}

fn main() {
    println!("cargo::rerun-if-changed=../../README.md\ncargo::rerun-if-changed=../../docs");
    let mut pages = vec!["../../README.md".into()];
    for folder in fs::read_dir("../../docs").unwrap() {
        let files = fs::read_dir(folder.unwrap().path()).unwrap();
        pages.extend(files.map(|file| file.unwrap().path()).filter(|it| !it.ends_with(ELSEWHERE)));
    }
    let tests = String::from_iter(pages.iter().filter_map(|page| test_of(page)));
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap()).join("pages.rs"), tests).unwrap();
}
