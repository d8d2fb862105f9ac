//! The device's options. The plugin reads each from a `SOFTVERBS_*` variable.

use std::ffi::OsString;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueHint;
use softverbs_engine::Settings;

use crate::output::complain;

pub type Variables = Vec<(&'static str, OsString)>;

#[derive(Default, clap::Args)]
pub struct Options {
    /// Speak RoCEv2 on this interface. Without it, only this user's processes on this host can be reached
    #[arg(long, value_name = "IF")]
    netdev: Option<String>,
    /// `udp` sends same-host traffic over UDP port 4791 too; alone, it implies `--netdev lo`
    #[arg(long, value_name = "auto|udp")]
    link: Option<String>,
    /// Join a private same-host fabric, so that parallel jobs cannot meet
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
    /// Refuse a queue that is larger than the device's limits, or lower it to them
    #[arg(long, value_name = "strict|clamp")]
    caps: Option<String>,
    /// Set a device limit by its ibverbs name, such as max_qp_wr=64; may be repeated
    #[arg(long, value_name = "NAME=N")]
    limit: Vec<String>,
    /// Damage packets, such as loss=1%,reorder=1%,duplicate=1%,corrupt=1%,delay=2ms
    #[arg(long, value_name = "FAULTS")]
    fault: Vec<String>,
    /// Repeat the faults of an earlier run
    #[arg(long, value_name = "N")]
    seed: Option<String>,
    /// Make the Nth call of a verb fail, such as reg_mr@3=ENOMEM; may be repeated
    #[arg(long, value_name = "VERB@N=ERRNO")]
    fail: Vec<String>,
    /// Append the device's packets to a capture that Wireshark opens
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pcap: Option<PathBuf>,
    /// Report misuse that hardware lets pass, and fail the run
    #[arg(long)]
    check: bool,
    /// Print no explanations on stderr
    #[arg(long)]
    quiet: bool,
}

impl Options {
    /// The variables to set, and the settings that the device will make of them and the inherited ones.
    pub fn resolve(self) -> Result<(Variables, Settings)> {
        let mut variables = self.into_variables()?;
        let given = |name: &str| variables.iter().find(|(given, _)| *given == name).map(|(_, value)| value.clone());
        let settings = Settings::from_variables(|name| given(name).or_else(|| std::env::var_os(name)))?;
        // One seed for all the program's processes, or the run could not be repeated.
        if settings.faults.is_some() && settings.seed.is_none() {
            let seed = fastrand::u32(..);
            complain(format_args!("faults are drawn with --seed {seed}; give that to repeat them"));
            variables.push(("SOFTVERBS_SEED", seed.to_string().into()));
        }
        Ok((variables, settings))
    }

    fn into_variables(self) -> Result<Variables> {
        let text = |value: Option<String>| value.map(OsString::from);
        let list = |values: Vec<String>| (!values.is_empty()).then(|| values.join(",").into());
        let switch = |on: bool| on.then(|| "1".into());
        ensure!(
            self.pcap.as_deref() != Some("-".as_ref()),
            "--pcap -: standard output is the program's; name a file or a named pipe"
        );
        // The program may change directory before it opens the device.
        let pcap = self.pcap.map(path::absolute).transpose().context("--pcap")?;
        let variables = [
            ("SOFTVERBS_NETDEV", text(self.netdev)),
            ("SOFTVERBS_LINK", text(self.link)),
            ("SOFTVERBS_FABRIC", text(self.fabric)),
            ("SOFTVERBS_CAPS", text(self.caps)),
            ("SOFTVERBS_LIMIT", list(self.limit)),
            ("SOFTVERBS_FAULT", list(self.fault)),
            ("SOFTVERBS_SEED", text(self.seed)),
            ("SOFTVERBS_FAIL", list(self.fail)),
            ("SOFTVERBS_PCAP", pcap.map(OsString::from)),
            ("SOFTVERBS_CHECK", switch(self.check)),
            ("SOFTVERBS_QUIET", switch(self.quiet)),
        ];
        Ok(variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }
}
