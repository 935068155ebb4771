//! Each of the driver's result codes, as the error that a caller gets.

use cuda_graph::{
    Error,
    ErrorKind::{self, *},
    Graph,
    sys::{self, CUresult},
};
use cuda_sim::Options;
use cuda_suite::{on_sim, refused};

/// Every failure in `cuda.h`, by its number there.
const KINDS: [(ErrorKind, &[u32]); 13] = [
    (
        Unavailable,
        &[3, 4, 34, 36, 46, 100, 102, 216, 221, 223, 802, 803, 804, 805, 806, 807, 808, 809],
    ),
    (InvalidArgument, &[101, 701, 703, 712, 713, 720, 912, 914, 915]),
    (Unsupported, &[215, 217, 224, 402, 711, 801, 811]),
    (InvalidModule, &[200, 209, 218, 222, 225, 300, 302, 303, 812]),
    (NotFound, &[500]),
    (OutOfMemory, &[2]),
    (UpdateRefused, &[910]),
    (Capturing, &[900, 906, 907]),
    (CaptureFailed, &[901, 902, 903, 904, 905]),
    (WrongThread, &[908]),
    (DeviceFault, &[214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911]),
    (File, &[301]),
    (
        Driver,
        &[
            1, 5, 6, 7, 8, 201, 202, 205, 206, 207, 208, 210, 211, 212, 213, 219, 304, 400, 401,
            600, 704, 705, 708, 709, 800, 909, 913, 916, 999,
        ],
    ),
];

/// Those outside `Driver` whose name is all that there is to say, or whose caller knows what was asked for.
const WITHOUT_ADVICE: [u32; 8] = [2, 215, 224, 301, 500, 703, 914, 915];

fn failure(function: &'static str, code: u32) -> sys::Error {
    sys::Error::Call { function, code: CUresult(code) }
}

#[test]
fn every_result_code_has_its_kind_and_where_one_is_known_a_remedy() {
    for number in 1..2000 {
        let (code, bare) = (CUresult(number), failure("cuAny", number));
        let listed = KINDS.iter().find(|(_, codes)| codes.contains(&number)).map(|&(kind, _)| kind);
        assert_eq!(listed.is_some(), code.name().is_some(), "{code}");
        let (kind, error) = (listed.unwrap_or(Driver), Error::from(bare.clone()));
        assert_eq!((error.kind(), error.code()), (kind, Some(code)), "{error}");
        assert_eq!(code.is_device_fault(), kind == DeviceFault, "{code}");
        if kind != Driver {
            let has_advice = error.to_string().starts_with(&format!("{bare}; "));
            assert_eq!(has_advice, !WITHOUT_ADVICE.contains(&number), "{error}");
        }
    }
}

#[test]
fn a_driver_that_cannot_start_is_unavailable_with_a_remedy() {
    for (code, remedy) in
        [(803, "reboot"), (802, "fabricmanager"), (34, "stubs"), (999, "nvidia_uvm")]
    {
        refused(Err::<(), _>(failure("cuInit", code).into()), Unavailable, &[remedy]);
    }
}

#[test]
fn a_client_that_mps_ends_has_a_device_fault() {
    let sim = cuda_suite::simulator(Options::default());
    let context = cuda_graph::Context::with_driver(sim.driver(), 0).unwrap();
    sim.fail_next("cuGraphCreate", CUresult::CUDA_ERROR_MPS_CLIENT_TERMINATED);
    refused(Graph::new(&context), DeviceFault, &["MPS", "restart"]);
    refused(cuda_graph::Stream::new(&context), DeviceFault, &["MPS", "restart"]);
}

#[test]
fn another_librarys_failure_in_a_capture_gets_the_likely_cause() {
    on_sim(Options::default(), |t, _| {
        // The second is as cudarc prints its error.
        let errors: [(Box<dyn std::error::Error + Send + Sync>, _); 3] = [
            (failure("cuStreamWaitEvent", 905).into(), "disable_event_tracking"),
            ("DriverError(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, \"\")".into(), "the first error"),
            (failure("cuStreamSynchronize", 900).into(), "warm other libraries up"),
        ];
        for (error, remedy) in errors {
            // SAFETY: the closure makes no call.
            let captured =
                Graph::capture(&t.context, |c| Ok(unsafe { c.foreign(|_| Err(error)) }?));
            refused(captured, CaptureFailed, &[remedy]);
        }
        Ok(())
    });
}
