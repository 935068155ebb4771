//! The suite. Every test makes the same assertions on the simulator and on a GPU:
//! `CUDA_SUITE_BACKEND` is `sim` (the default) or `gpu`.
#![allow(unsafe_code)]

mod accumulator;
mod allocations;
mod attributes;
mod batches;
mod buffers;
mod callbacks;
mod capture;
mod capture_cases;
mod captured_copies;
mod changes;
mod children;
mod cleanup;
mod contexts;
mod conversions;
mod copies;
mod copy_cases;
mod driver_facts;
mod editing;
mod graphs;
mod guards;
mod handles;
mod kernels;
mod layouts;
mod library_kernels;
mod lifetime_cases;
mod model;
mod modules;
mod nodes;
mod pairing;
mod process;
mod rebuilding;
mod replay;
mod replay_blocks;
mod replay_cases;
mod streams;
mod tensor_files;
mod transfer_nodes;
mod transfers;
mod updates;
mod views;
