//! What needs no GPU.

#[path = "../../examples/llama/checkpoint.rs"]
mod checkpoint;
#[path = "../../examples/llama/model/mod.rs"]
mod model;

mod graphed;
mod kv_cache;
mod llama;

/// Asserts that `result` is an error that has all of `phrases`.
#[track_caller]
fn assert_fails<T>(result: Result<T, impl std::fmt::Display>, phrases: &[&str]) {
    let Err(error) = result else { panic!("there was no error about {phrases:?}") };
    let error = format!("{error:#}");
    assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{phrases:?} is not in: {error}");
}
