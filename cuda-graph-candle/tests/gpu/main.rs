//! What needs a GPU. Without one, each test fails.

#[allow(dead_code, reason = "the example uses the rest")]
#[path = "../../examples/llama/model/mod.rs"]
mod model;

mod custom;
mod models;
mod refusals;
mod tensors;
mod threads;

use std::{
    ops::Deref,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    thread,
};

use candle_core::{Device, Result, Tensor};

/// Tests take turns on one device, which then loads each of candle's modules once.
fn gpu() -> Turn {
    static DEVICE: LazyLock<Mutex<Device>> =
        LazyLock::new(|| Mutex::new(Device::new_cuda(0).expect("these tests need a GPU")));
    Turn(DEVICE.lock().unwrap_or_else(PoisonError::into_inner))
}

struct Turn(MutexGuard<'static, Device>);

impl Deref for Turn {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.0
    }
}

impl Drop for Turn {
    /// compute-sanitizer can deadlock if the test's thread ends while the cleanup thread is in the driver.
    fn drop(&mut self) {
        if !thread::panicking() {
            self.synchronize().unwrap();
            cuda_graph::flush().unwrap();
            cuda_graph::Context::new(0).unwrap().trim().unwrap();
            cuda_graph::flush().unwrap();
        }
    }
}

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.flatten_all()?.to_vec1()
}

/// Asserts that `result` is an error that has all of `phrases`.
#[track_caller]
fn assert_fails<T>(result: Result<T>, phrases: &[&str]) {
    let Err(error) = result else { panic!("there was no error about {phrases:?}") };
    let error = error.to_string();
    assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{phrases:?} is not in: {error}");
}
