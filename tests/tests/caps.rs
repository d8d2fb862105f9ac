//! Sizes of QPs, CQs and SRQs: granted honestly, and refused or clamped above a limit.

use softverbs_tests::{CProgram, Layout, Testbed};

const EINVAL: i32 = 22;
const LOW_LIMITS: &str =
    "--limit max_qp_wr=64 --limit max_sge=4 --limit max_cqe=60 --limit max_srq_wr=50 --limit max_srq_sge=3";
/// With `LOW_LIMITS`: a request that is one too high in one place, and that place.
const TOO_HIGH: [(&str, &[u32], usize); 7] = [
    ("qp", &[65, 1, 1, 1, 0], 0),
    ("qp", &[1, 65, 1, 1, 0], 1),
    ("qp", &[1, 1, 5, 1, 0], 2),
    ("qp", &[1, 1, 1, 5, 0], 3),
    ("cq", &[61], 0),
    ("srq", &[51, 1], 0),
    ("srq", &[1, 4], 1),
];

struct Device(Testbed);

impl Device {
    fn new() -> Self {
        let bed = Testbed::new(Layout::Ring);
        bed.server.compile(&CProgram::new("tests/c/caps.c"));
        Self(bed)
    }

    /// The granted sizes, which the program has checked against what the object holds, or the errno.
    fn ask(&self, options: &str, object: &str, sizes: &[u32]) -> Result<Vec<u32>, i32> {
        let program = self.0.server.run("caps").options(options).arg(object).args(sizes.iter().map(u32::to_string));
        let output = program.succeed().stdout;
        match output.trim().strip_prefix("errno ") {
            Some(errno) => Err(errno.parse().unwrap()),
            None => Ok(output.split_whitespace().map(|size| size.parse().unwrap()).collect()),
        }
    }
}

#[track_caller]
fn assert_at_least(granted: &[u32], asked: &[u32]) {
    assert!(granted.len() == asked.len() && granted.iter().zip(asked).all(|(a, b)| a >= b), "{granted:?} < {asked:?}");
}

#[test]
fn queues_hold_what_was_granted_which_is_at_least_what_was_asked() {
    let device = Device::new();
    for (object, asked) in [
        ("qp", &[0, 0, 0, 0, 0][..]),
        ("qp", &[1, 1, 1, 1, 0]),
        ("qp", &[100, 37, 3, 5, 61]),
        ("qp", &[4096, 4096, 32, 32, 512]),
        ("cq", &[1]),
        ("cq", &[1000]),
        ("cq", &[1_000_000]),
        ("srq", &[1, 0]),
        ("srq", &[4097, 27]),
    ] {
        assert_at_least(&device.ask("", object, asked).unwrap(), asked);
    }
}

#[test]
fn the_advertised_limits_are_generous_and_true() {
    let device = Device::new();
    let limits = device.ask("", "limits", &[]).unwrap();
    assert_at_least(&limits, &[4096, 32, 1_000_000, 4096, 27, 128]);
    let [wr, sge, cqe, srq_wr, srq_sge, _] = limits[..] else { panic!("{limits:?}") };
    for (object, mut sizes) in [("qp", vec![wr, wr, 1, 1, 0]), ("cq", vec![cqe]), ("srq", vec![srq_wr, 1])] {
        assert_eq!(device.ask("", object, &sizes).unwrap()[0], sizes[0]);
        sizes[0] += 1;
        assert_eq!(device.ask("", object, &sizes), Err(EINVAL));
    }
    assert_eq!(device.ask("", "qp", &[1, 1, sge + 1, 1, 0]), Err(EINVAL));
    assert_eq!(device.ask("", "srq", &[1, srq_sge + 1]), Err(EINVAL));
    assert_eq!(device.ask("", "qp", &[1, 1, 1, 1, 1 << 20]), Err(EINVAL));
    assert_eq!(device.ask("", "cq", &[0]), Err(EINVAL));
}

#[test]
fn a_lowered_limit_is_advertised_and_enforced() {
    let device = Device::new();
    assert_eq!(device.ask(LOW_LIMITS, "limits", &[]).unwrap()[..5], [64, 4, 60, 50, 3]);
    for (object, sizes, place) in TOO_HIGH {
        assert_eq!(device.ask(LOW_LIMITS, object, sizes), Err(EINVAL), "{object} {sizes:?}");
        let mut at_the_limit = sizes.to_vec();
        at_the_limit[place] -= 1;
        assert_eq!(device.ask(LOW_LIMITS, object, &at_the_limit).unwrap()[place], at_the_limit[place]);
    }
}

#[test]
fn clamping_lowers_a_request_to_the_limit() {
    let device = Device::new();
    for (object, sizes, place) in TOO_HIGH {
        let granted = device.ask(&format!("--caps clamp {LOW_LIMITS}"), object, sizes).unwrap();
        assert_eq!(granted[place], sizes[place] - 1, "{object} {sizes:?}");
    }
    let granted = device.ask("--caps clamp --limit max_qp_wr=8", "qp", &[u32::MAX; 5]).unwrap();
    assert_eq!(granted[..2], [8, 8]);
    assert!((512..=4096).contains(&granted[4]), "{granted:?}");
}
