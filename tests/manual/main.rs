//! The programs of the README and the guide, on the driver that `CUDA_SUITE_BACKEND` names.
#![allow(unsafe_code)]

use std::{cell::OnceCell, env, fmt::Debug, sync::Mutex};

use cuda_graph::sys::Driver;
use cuda_sim::Sim;
use cuda_suite::{TempFolder, safetensors_bytes, test_driver, wants_gpu};

include!(concat!(env!("OUT_DIR"), "/pages.rs"));

thread_local! {
    static SIM: OnceCell<Sim> = const { OnceCell::new() };
}

/// What a page gets in the place of the system's driver.
fn driver() -> Driver {
    if wants_gpu() {
        return test_driver();
    }
    SIM.with(|sim| sim.get_or_init(|| Sim::new().unwrap()).driver().clone())
}

/// Runs a page in a folder of its own, which has the model that the guide opens.
fn run<E: Debug>(page: fn() -> Result<(), E>) {
    static WORKING_FOLDER: Mutex<()> = Mutex::new(());
    let _turn = WORKING_FOLDER.lock();
    let folder = TempFolder::empty();
    let weight = ("fc.weight", "F32", &[4, 2][..], bytemuck::cast_slice(&[0.5f32; 8]));
    folder.write("model/model.safetensors", safetensors_bytes(&[weight]));

    let before = env::current_dir().unwrap();
    env::set_current_dir(folder.join("")).unwrap();
    let outcome = page();
    env::set_current_dir(before).unwrap();
    outcome.unwrap();
    let mistakes = SIM.with(|sim| sim.get().map(|sim| [sim.violations(), sim.races()].concat()));
    assert_eq!(mistakes.unwrap_or_default(), [""; 0]);
}
