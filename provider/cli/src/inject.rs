//! `softverbs inject`: makes the device of running processes fail as hardware can.

use anyhow::{Result, bail, ensure};
use softverbs_engine::inspect::{self, Injection};
use softverbs_engine::settings::number;
use softverbs_host::Block;
use softverbs_host::inspect::Process;
use softverbs_wire::Qpn;

use crate::output;
use crate::selection::{self, Selection};

#[derive(clap::Args)]
#[command(after_help = "Without --pid or --qpn, it hits all of your processes in one fabric: the one that is named, \
                        or else the default one.")]
pub struct Args {
    /// What happens
    #[arg(value_enum, ignore_case = true)]
    event: Event,
    #[command(flatten)]
    selection: Selection,
    /// Only this QP, its CQs, or the device of its process
    #[arg(long, value_name = "QPN", value_parser = parse_qpn)]
    qpn: Option<Qpn>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Event {
    /// IBV_EVENT_PORT_ERR; no packet comes or goes
    #[value(alias = "port_down")]
    PortDown,
    /// IBV_EVENT_PORT_ACTIVE, after port-down
    #[value(alias = "port_up")]
    PortUp,
    /// IBV_EVENT_QP_FATAL; QPs go to ERROR and flush their requests
    #[value(alias = "qp_error")]
    QpError,
    /// IBV_EVENT_CQ_ERR, and an error of each QP that uses the CQ
    #[value(alias = "cq_overrun")]
    CqOverrun,
    /// IBV_EVENT_DEVICE_FATAL; all QPs flush, and verbs fail with EIO until the device is reopened
    #[value(alias = "device_fatal")]
    DeviceFatal,
}

impl Event {
    fn injection(self, qpn: Option<Qpn>) -> Injection {
        match self {
            Self::PortDown => Injection::PortDown,
            Self::PortUp => Injection::PortUp,
            Self::QpError => Injection::QpError(qpn),
            Self::CqOverrun => Injection::CqOverrun(qpn),
            Self::DeviceFatal => Injection::DeviceFatal,
        }
    }

    fn outcome(self, hits: usize) -> String {
        match (self, hits) {
            (Self::PortDown, _) => "the port is down".into(),
            (Self::PortUp, _) => "the port is up".into(),
            (Self::QpError, 0) => "no QP to stop; those in RESET or ERROR are left alone".into(),
            (Self::QpError, 1) => "1 QP moved to ERROR".into(),
            (Self::QpError, _) => format!("{hits} QPs moved to ERROR"),
            (Self::CqOverrun, 0) => "no CQ that still works".into(),
            (Self::CqOverrun, 1) => "1 CQ overran".into(),
            (Self::CqOverrun, _) => format!("{hits} CQs overran"),
            (Self::DeviceFatal, _) => "the device has failed".into(),
        }
    }
}

fn parse_qpn(text: &str) -> Result<Qpn, &'static str> {
    let qpn = number(text).and_then(|value| Some(Qpn::new(value as u32)).filter(|qpn| u64::from(qpn.get()) == value));
    qpn.ok_or("expected a number of 24 bits, such as 0x1a4f02 or 1724162")
}

fn title(process: &Process) -> String {
    selection::title(process.pid, &selection::program_of(process), process.profile.fabric.as_deref())
}

pub fn run(args: Args) -> Result<()> {
    let targets = args.targets()?;
    let injection = args.event.injection(args.qpn);
    // The event may end them, and their names with them.
    let titles: Vec<_> = targets.iter().map(title).collect();
    let answers = selection::ask_each(&targets, |process| Ok(inspect::inject(process.block, injection)?))?;
    for (title, answer) in titles.iter().zip(&answers) {
        let silence = || "no answer; it has ended, or it is stopped and gets the event when it continues".into();
        output::report(format_args!("{title}: {}", answer.map_or_else(silence, |hits| args.event.outcome(hits))));
    }
    ensure!(answers.iter().flatten().any(|&hits| hits != 0), "nothing is known to have been hit");
    Ok(())
}

impl Args {
    /// Fails unless everything that was named exists, so that a mistake hits nothing.
    fn targets(&self) -> Result<Vec<Process>> {
        let (pids, fabric) = (&self.selection.pid, self.selection.fabric());
        // Other fabrics are other jobs, which only a name may reach.
        let is_named = !pids.is_empty() || self.qpn.is_some() || fabric.is_some();
        let (mut targets, others): (Vec<_>, Vec<_>) = softverbs_host::inspect::processes()?
            .into_iter()
            .partition(|process| self.selection.includes(process) && (is_named || process.profile.fabric.is_none()));

        let place = match fabric {
            Some(name) => format!(" in fabric {name:?}"),
            None if is_named || others.is_empty() => String::new(),
            None => " in the default fabric".into(),
        };
        let absent = pids.iter().find(|&&pid| targets.iter().all(|process| process.pid != pid));
        if absent.is_some() || targets.is_empty() {
            let who = absent.map_or("no process".into(), |pid| format!("no process with pid {pid}"));
            let users: Vec<_> = targets.iter().chain(&others).map(title).collect();
            let hint = match users.is_empty() {
                true => "; only this user's processes in this network namespace count".into(),
                false => format!("; these do: {}", users.join(", ")),
            };
            bail!("{who} has the device open{place}{hint}");
        }
        if let Some(qpn) = self.qpn {
            targets.retain(|process| process.block == Block::of(qpn));
            let report = targets.first().map(|owner| inspect::report(owner.block)).transpose()?;
            let exists = report.is_some_and(|report| report.is_none_or(|it| it.qps.iter().any(|qp| qp.qpn == qpn)));
            let owners = if pids.is_empty() { &place } else { " in the processes that --pid names" };
            ensure!(exists, "there is no QP {qpn}{owners}; `softverbs stat` lists them");
        }
        Ok(targets)
    }
}
