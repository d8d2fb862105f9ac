//! Runs the probe as `softverbs run` would run a program.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use softverbs_engine::settings;
use softverbs_host::LinkChoice;

use super::Verdict;
use crate::environment;
use crate::options::Options;

pub fn run(link: LinkChoice, netdev: Option<&str>) -> Verdict {
    attempt(link, netdev).map_or_else(|error| Verdict::Failure(format!("{error:#}")), Verdict::Good)
}

fn attempt(link: LinkChoice, netdev: Option<&str>) -> Result<String> {
    let mut probe = Command::new(env::current_exe().context("cannot find this executable")?);
    // It is the machine that is on trial, not the faults that the user has asked for.
    for name in settings::variables() {
        probe.env_remove(name);
    }
    probe.args(["doctor", "--probe"]).env_remove("SOFTVERBS_LOG").envs(environment::for_exec(Options::default())?);
    probe.envs((link == LinkChoice::Udp).then_some(("SOFTVERBS_LINK", "udp")));
    probe.envs(netdev.map(|name| ("SOFTVERBS_NETDEV", name)));

    let output = probe.output().context("cannot start the test program")?;
    let complaints = String::from_utf8_lossy(&output.stderr).replace("softverbs: ", "");
    ensure!(output.status.code().is_some(), "{complaints}the test program was ended by {}", output.status);
    ensure!(output.status.success(), "{}", complaints.trim_end());
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}
