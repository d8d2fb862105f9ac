//! What softverbs offers for testing and debugging, each feature provoked through a real program.

mod capture;
mod check;
mod doctor;
mod explanations;
mod faults;
mod inject;
mod options;
mod puppet;
mod stat;
mod tutorial;

/// Like `on_every_layout`, with one layout for each link.
#[macro_export]
macro_rules! on_both_links {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn ring() {
                super::$test(softverbs_tests::Layout::Ring);
            }

            #[test]
            fn udp() {
                super::$test(softverbs_tests::Layout::LocalUdp);
            }
        }
    )+};
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Checks that softverbs said exactly one thing, with all these parts in it.
#[track_caller]
fn assert_says(program: &softverbs_tests::Finished, parts: &[&str]) {
    let said = program.explanations();
    assert_eq!(said.len(), 1, "{said:#?}");
    println!("{}", said[0]);
    assert_mentions(said[0], parts);
}

#[track_caller]
fn assert_silent(program: &softverbs_tests::Finished) {
    assert_eq!(program.explanations(), [""; 0]);
}
