//! The suite. Every test makes the same assertions on the simulator and on a GPU:
//! `CUDA_SUITE_BACKEND` is `sim` (the default) or `gpu`.
#![allow(unsafe_code)]

mod accumulator;
mod allocations;
mod attributes;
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
mod driver_facts;
mod editing;
mod graphs;
mod guards;
mod handles;
mod kernels;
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
mod transfers;
mod updates;
