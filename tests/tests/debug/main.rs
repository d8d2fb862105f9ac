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

use softverbs_tests::on_both_links;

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
