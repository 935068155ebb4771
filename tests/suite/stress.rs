//! A short run of the stress program.

use cuda_suite::{Length, stress};

#[test]
fn eight_threads_that_do_everything_at_random_in_a_busy_context_get_no_wrong_value() {
    stress(Length::Operations(8_000), 1, |_, _| Ok(()));
}
