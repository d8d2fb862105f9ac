//! The options of `softverbs run`, which reach the device as `SOFTVERBS_*` variables.

mod fail;
mod fault;
mod limits;

use std::ffi::OsString;
use std::path::PathBuf;

pub use fail::FailRule;
pub use fault::FaultRates;
pub use limits::Limits;
use softverbs_host::{LinkChoice, Profile};

/// Each is read from the variable `SOFTVERBS_` and its name in capitals.
const OPTIONS: [&str; 12] =
    ["netdev", "link", "fabric", "caps", "limit", "fault", "seed", "fail", "pcap", "check", "quiet", "gso"];

/// What happens to a request above a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CapsPolicy {
    #[default]
    Strict,
    Clamp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub profile: Profile,
    pub caps: CapsPolicy,
    pub limits: Limits,
    pub faults: Option<FaultRates>,
    pub seed: Option<u64>,
    pub fail: Vec<FailRule>,
    pub pcap: Option<PathBuf>,
    pub check: bool,
    pub quiet: bool,
    /// Whether UDP packets leave in segmentation-offload trains.
    pub gso: bool,
}

/// A value that is not one of the accepted forms.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("--{option} ({}) {value:?}: {problem}", variable_of(option))]
pub struct BadSetting {
    pub option: &'static str,
    pub value: String,
    pub problem: String,
}

impl Settings {
    pub fn from_environment() -> Result<Settings, BadSetting> {
        Self::from_variables(|name| std::env::var_os(name))
    }

    /// `variable` gives the value of a name such as `SOFTVERBS_NETDEV`. An empty one counts as unset. Options that
    /// may be repeated are joined with commas.
    pub fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Result<Settings, BadSetting> {
        let source = Source(variable);
        let link = [("auto", LinkChoice::Auto), ("udp", LinkChoice::Udp)];
        let caps = [("strict", CapsPolicy::Strict), ("clamp", CapsPolicy::Clamp)];
        let mut profile = Profile {
            netdev: source.read("netdev", |name| Ok(name.to_owned()))?,
            link: source.read("link", |word| choose(word, &link))?.unwrap_or_default(),
            fabric: None,
        };
        profile.fabric = source.read("fabric", |name| match profile.interface() {
            Some(_) => Err("a fabric is private to this host, so it cannot go with --netdev or --link udp".into()),
            None if name.len() > 255 => Err("a name has at most 255 bytes".into()),
            None => Ok(name.to_owned()),
        })?;
        let seed = |text: &str| number(text).ok_or_else(|| "expected a whole number, such as 42".to_owned());
        Ok(Settings {
            profile,
            caps: source.read("caps", |word| choose(word, &caps))?.unwrap_or_default(),
            limits: source.read("limit", Limits::parse)?.unwrap_or_default(),
            faults: source.read("fault", FaultRates::parse)?,
            seed: source.read("seed", seed)?,
            fail: source.read("fail", |list| items(list).map(FailRule::parse).collect())?.unwrap_or_default(),
            pcap: source.raw("pcap").map(PathBuf::from),
            check: source.read("check", switch)?.unwrap_or(false),
            quiet: source.read("quiet", switch)?.unwrap_or(false),
            gso: source.read("gso", switch)?.unwrap_or(true),
        })
    }
}

/// The names of the variables that hold the settings.
pub fn variables() -> impl Iterator<Item = String> {
    OPTIONS.into_iter().map(variable_of)
}

fn variable_of(option: &str) -> String {
    format!("SOFTVERBS_{}", option.to_uppercase())
}

/// A sentence for each variable in the environment that is one slip away from a setting's. Others are not ours to judge.
pub fn misspellings() -> impl Iterator<Item = String> {
    std::env::vars_os().filter_map(|(name, _)| {
        let name =
            name.into_string().ok().filter(|name| name.get(..4).is_some_and(|it| it.eq_ignore_ascii_case("soft")))?;
        let slips = |known: &String| strsim::osa_distance(&name.to_uppercase(), known);
        let meant = variables().chain(["SOFTVERBS_LOG".into()]).min_by_key(slips)?;
        (name != meant && slips(&meant) <= 1).then(|| format!("{name} is ignored; did you mean {meant}?"))
    })
}

struct Source<F>(F);

impl<F: Fn(&str) -> Option<OsString>> Source<F> {
    fn raw(&self, option: &str) -> Option<OsString> {
        debug_assert!(OPTIONS.contains(&option));
        self.0(&variable_of(option)).filter(|value| !value.is_empty())
    }

    fn read<T>(
        &self,
        option: &'static str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, BadSetting> {
        let Some(value) = self.raw(option) else { return Ok(None) };
        let parsed = value.to_str().ok_or_else(|| "it is not UTF-8".to_owned()).and_then(|text| parse(text.trim()));
        parsed.map(Some).map_err(|problem| BadSetting { option, value: value.to_string_lossy().into(), problem })
    }
}

fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let word = word.trim();
    choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(&word.replace('-', "_")))
        .map(|&(_, value)| value)
        .ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            format!("{word:?} is not one of {}", names.join(", "))
        })
}

fn switch(word: &str) -> Result<bool, String> {
    let (on, off) = (["1", "on", "true", "yes"], ["0", "off", "false", "no"]);
    choose(word, &[on.map(|word| (word, true)), off.map(|word| (word, false))].concat())
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// A whole number in decimal, or in hexadecimal after `0x`.
pub fn number(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustix::io::Errno;

    use super::*;
    use crate::Verb;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        Settings::from_variables(|asked| (asked == format!("SOFTVERBS_{name}")).then(|| value.into()))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn values_work_as_people_type_them() {
        let faults = |text| with("FAULT", text).unwrap().faults.unwrap();
        for text in ["loss=1%", "LOSS = 0.01", "loss=1 %,", " loss=1e-2"] {
            assert_eq!(faults(text), FaultRates { loss: 0.01, ..FaultRates::default() }, "{text}");
        }
        for text in ["delay=2ms", "Delay=2 MS", "delay=0.002s", "delay=2000us", "delay=2000µs"] {
            assert_eq!(faults(text).delay, Duration::from_millis(2), "{text}");
        }
        assert_eq!(with("LINK", "UDP").unwrap().profile.link, LinkChoice::Udp);
        assert_eq!(with("LIMIT", "max-qp-wr=0x40, MAX_SGE = 2").unwrap().limits.max_qp_wr, 64);
        for text in ["reg_mr@3=ENOMEM", "IBV_REG_MR @ 3 = enomem", "reg_mr@3=12"] {
            let rule = FailRule { verb: Verb::RegMr, call: 3, errno: Errno::NOMEM };
            assert_eq!(with("FAIL", text).unwrap().fail, [rule], "{text}");
        }
    }

    #[test]
    fn mistakes_get_the_accepted_forms() {
        for (name, value, hint) in [
            ("FAULT", "los=1%", "loss, reorder, duplicate, corrupt, delay"),
            ("FAULT", "loss=5", "5%"),
            ("FAULT", "loss=1", "1%"),
            ("FAULT", "loss=nan", "0.01"),
            ("FAULT", "loss=60%,corrupt=60%", "100%"),
            ("FAULT", "delay=2", "2ms"),
            ("FAULT", "delay=1e30s", "10s"),
            ("LIMIT", "max_wr=1", "max_qp_wr"),
            ("LIMIT", "max_sge=33", "32"),
            ("FAIL", "reg_mr", "reg_mr@3=ENOMEM"),
            ("FAIL", "reg_mr@0=ENOMEM", "from 1"),
            ("FAIL", "regmr@1=ENOMEM", "reg_mr"),
            ("FAIL", "reg_mr@1=EFOO", "EINVAL"),
            ("CAPS", "loose", "strict, clamp"),
            ("SEED", "-1", "42"),
        ] {
            let message = with(name, value).unwrap_err();
            assert!(message.contains(hint), "{message}");
        }
    }
}
