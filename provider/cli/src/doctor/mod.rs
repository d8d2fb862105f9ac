//! `softverbs doctor`: checks this machine, and says what to fix.

mod machine;
mod probe;
mod trial;

use anyhow::{Result, ensure};
use softverbs_engine::Settings;
use softverbs_host::LinkChoice;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Also check this interface, and fail if RoCEv2 cannot be spoken on it [default: $SOFTVERBS_NETDEV]
    #[arg(long, value_name = "IF")]
    netdev: Option<String>,
    /// Be the verbs program that sends the message
    #[arg(long, hide = true)]
    probe: bool,
}

enum Verdict {
    Good(String),
    /// Something works less well, or only an option that was not asked for is affected.
    Warning(String),
    Failure(String),
}

#[derive(Default)]
struct Report {
    warnings: usize,
    failures: usize,
}

impl Report {
    /// Prints at once, since a later check may be slow. Returns false for a failure.
    fn add(&mut self, subject: &str, verdict: Verdict) -> bool {
        let (mark, text) = match &verdict {
            Verdict::Good(text) => ("ok", text),
            Verdict::Warning(text) => ("warn", text),
            Verdict::Failure(text) => ("FAIL", text),
        };
        let head = format!("{mark:<4}  {subject:<14}  ");
        output::report(format_args!("{head}{}", text.replace('\n', &format!("\n{:1$}", "", head.len()))));
        let failed = matches!(verdict, Verdict::Failure(_));
        self.warnings += usize::from(matches!(verdict, Verdict::Warning(_)));
        self.failures += usize::from(failed);
        !failed
    }
}

pub fn run(args: Args) -> Result<()> {
    if args.probe {
        return probe::send_one_message();
    }
    let settings = Settings::from_environment();
    let inherited = settings.as_ref().ok().and_then(|settings| settings.profile.interface());
    let netdev = args.netdev.as_deref().or(inherited);

    let mut report = Report::default();
    report.add("kernel", machine::kernel(&rustix::system::uname().release().to_string_lossy()));
    let has_library = report.add("libibverbs", machine::libibverbs());
    report.add("librdmacm", machine::librdmacm());
    report.add("environment", machine::environment(&settings));
    let has_plugin = report.add("plugin", machine::plugin());
    let has_service = report.add("host service", machine::service());
    report.add("descriptors", machine::descriptors());
    report.add("socket buffers", machine::socket_buffers());
    let has_interface = report.add("interfaces", machine::interfaces(netdev));
    if has_library && has_plugin && has_service {
        let works = report.add("shared memory", trial::run(LinkChoice::Auto, None));
        if works && has_interface {
            let verdict = match trial::run(LinkChoice::Udp, netdev) {
                Verdict::Failure(text) if netdev.is_none() => {
                    Verdict::Warning(text + "\nonly --netdev and --link udp are affected")
                }
                verdict => verdict,
            };
            report.add("UDP port 4791", verdict);
        }
    }

    ensure!(report.failures == 0, "the device will not work until what is marked FAIL is fixed");
    let remark = if report.warnings == 0 { "" } else { ", with the warnings above" };
    output::report(format_args!("\nThe device works{remark}. Try: softverbs run -- ibv_devinfo"));
    Ok(())
}
