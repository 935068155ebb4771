//! The suite. Every test makes the same assertions on the simulator and on a GPU:
//! `CUDA_SUITE_BACKEND` is `sim` (the default) or `gpu`.
#![allow(unsafe_code)]

mod accumulator;
mod buffers;
mod callbacks;
mod cleanup;
mod contexts;
mod driver_facts;
mod graphs;
mod guards;
mod handles;
mod kernels;
mod library_kernels;
mod lifetime_cases;
mod modules;
mod process;
mod streams;
mod transfers;
mod updates;
