//! docs/testing.md and the programs in examples/.

use std::fs;

use softverbs_tests::{CProgram, Layout, Signal, Testbed, repository};

use crate::check::findings;
use crate::puppet::Puppet;
use crate::{assert_mentions, assert_silent, on_both_links, stat};

const LOG: &str = "record 0\nrecord 1\nrecord 2\nrecord 3\n";

fn page() -> String {
    fs::read_to_string(repository().join("docs/testing.md")).unwrap()
}

/// The words of a text that are the same in every run.
fn without_numbers(text: &str) -> String {
    text.split_whitespace().filter(|word| !word.contains(|c: char| c.is_ascii_digit())).collect::<Vec<_>>().join(" ")
}

/// Follows the page as a reader would: runs each command, compares what it prints, and applies each fix.
fn the_page_leads_from_the_broken_program_to_a_correct_one(layout: Layout) {
    let bed = Testbed::new(layout);
    let (page, path) = (page(), bed.client.home().join("broken_log.c"));
    let mut source = fs::read_to_string(repository().join("examples/broken_log.c")).unwrap();
    let mut runs = Vec::new();
    for (language, block) in page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')) {
        if language == "diff" {
            let without = |mark| -> String {
                block.split_inclusive('\n').filter(|line| !line.starts_with(mark)).map(|line| &line[1..]).collect()
            };
            assert_mentions(&source, &[&without('+')]);
            source = source.replace(&without('+'), &without('-'));
        }
        let sessions = block.split("$ softverbs run ").filter_map(|session| session.split_once("-- ./broken_log\n"));
        for (options, shown) in sessions {
            fs::write(&path, &source).unwrap();
            bed.client.compile(&CProgram::new(&path));
            let run = bed.client.run("broken_log").options(options).env("SOFTVERBS_LOG", "").finish();
            let printed = format!("{}{}", run.stderr, run.stdout);
            assert_eq!(without_numbers(&printed), without_numbers(shown), "{printed}");
            runs.push((run.status.code().unwrap(), run.stdout == LOG));
        }
    }
    // Two failures, then a bug that hides, is provoked, is reported, and is gone.
    assert_eq!(runs, [(1, false), (1, false), (0, true), (0, false), (3, true), (0, true)]);
}

fn check_finds_nothing_in_the_correct_examples(layout: Layout) {
    let bed = Testbed::new(layout);
    let mut names: Vec<_> =
        fs::read_dir(repository().join("examples")).unwrap().map(|it| it.unwrap().file_name()).collect();
    names.retain(|name| name != "broken_log.c" && name.to_string_lossy().ends_with(".c"));
    names.sort();
    assert_eq!(names, ["cm_client.c", "cm_server.c", "rdma_write.c"], "a new example needs a run here");
    for name in names {
        bed.client.compile(&CProgram::new(repository().join("examples").join(name)));
    }

    assert_silent(&bed.client.run("rdma_write").options("--check").succeed());
    let script = bed.client.install(repository().join("examples/pyverbs_send.py"));
    assert_eq!(findings(&bed.client.run("/usr/bin/python3").arg(script).options("--check").succeed()), [""; 0]);
    let mut server = bed.server.run("cm_server 7471").options("--check").spawn();
    server.await_cm_listener();
    // The server never ends, but it has cleaned up after one client when it serves the next.
    for _ in 0..2 {
        let client = bed.client.run("cm_client").args([&bed.server.address(), "7471", "hello"]);
        let client = client.options("--check").succeed();
        bed.assert_link_used(&client);
        assert_eq!(findings(&client), [""; 0]);
    }
    server.signal(Signal::TERM);
    assert_silent(&server.finish());
}

#[test]
fn the_page_names_every_counter() {
    let bed = Testbed::new(Layout::Ring);
    let (page, puppet) = (page(), Puppet::start(&bed.client, ""));
    let snapshot = stat::snapshot(&bed.client, "");
    for counters in [&snapshot["service"]["counters"], &stat::process(&bed.client, &puppet)["counters"]] {
        for name in counters.as_object().unwrap().keys() {
            assert!(page.contains(&format!("`{name}`")), "{name}");
        }
    }
}

on_both_links!(the_page_leads_from_the_broken_program_to_a_correct_one, check_finds_nothing_in_the_correct_examples);
