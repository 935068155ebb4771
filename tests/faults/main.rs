//! The tests that need the simulator's controls: injected failures, call counts, and its reports.
#![allow(unsafe_code)]

mod copies;
mod editing;
mod injected;
mod reclaiming;
mod simulator;
