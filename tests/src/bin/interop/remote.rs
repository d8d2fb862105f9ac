//! The other machine, reached by feeding a script to `PREFIX sh`. That works alike whether the prefix joins its
//! arguments, as ssh does, or keeps them apart, and whether or not it passes back an exit status.

use std::borrow::Cow;
use std::fs;

use softverbs_tests::{CProgram, Host, Running, attempt};

const READY: &str = "remote: ready";
const STATUS: &str = "remote: exit status ";

pub struct Remote {
    pub device: String,
    prefix: Vec<String>,
    /// Programs' working folder, and the first place on their `PATH`.
    folder: String,
    /// Where the transcripts of commands outside any row go.
    host: Host,
}

pub fn quote(word: &str) -> Cow<'_, str> {
    shlex::try_quote(word).expect("arguments hold no NUL")
}

impl Remote {
    /// Compiles `programs` there, in a folder that is removed again on drop.
    pub fn prepare(host: &Host, prefix: &[String], device: &str, programs: &[CProgram]) -> Self {
        let mut remote =
            Self { device: device.into(), prefix: prefix.into(), folder: String::new(), host: host.clone() };
        remote.folder = remote.ask("echo folder $(mktemp -d)", "folder ");
        let mut script = String::from("set -e\n");
        for program in programs {
            let mut sources = String::new();
            for file in program.files() {
                let name = file.file_name().expect("a file has a name").to_string_lossy();
                let text = fs::read_to_string(&file).expect("the source is readable");
                script += &format!("cat >{name} <<'END_OF_SOURCE'\n{text}END_OF_SOURCE\n");
                sources += &if name.ends_with(".c") { format!("{name} ") } else { String::new() };
            }
            let flags: String = program.flags().map(|flag| format!("{} ", quote(&flag.to_string_lossy()))).collect();
            // As one unoptimised file, because an emulated remote compiles slowly. A newer compiler may warn.
            script += &format!("cat {sources}| cc -o {} -x c - {flags}-O0 -g0 -Wno-error\n", program.name().display());
        }
        remote.ask(&format!("({script}echo compiled)"), "compiled");
        remote
    }

    /// Runs a script that must succeed. Returns the rest of the line of its output that starts with `label`.
    pub fn ask(&self, script: &str, label: &str) -> String {
        let (succeeded, output) = self.spawn(&self.host, script, None).finish();
        let answer = output.lines().find_map(|line| line.strip_prefix(label)).filter(|_| succeeded);
        answer.unwrap_or_else(|| panic!("a command failed on the remote; its output is above")).into()
    }

    /// Starts a command, and waits until the shell condition `ready` holds, in which `$pid` is the command's.
    pub fn spawn(&self, host: &Host, command: &str, ready: Option<&str>) -> Job {
        let folder = quote(&self.folder);
        let enter = if self.folder.is_empty() { String::new() } else { format!("cd {folder}; PATH={folder}:$PATH") };
        let wait = ready.map_or(String::new(), |condition| {
            format!("while kill -0 $pid; do if {condition}; then echo {READY}; break; fi; sleep 0.02; done")
        });
        // One compound command, so that the shell has read all of it before the watcher starts reading. The watcher
        // sees the end of its input when we go away, however that happens.
        let script = format!(
            "{{ exec 2>&1 3<&0; PATH=$PATH:/usr/sbin:/sbin; {enter}
            {command} </dev/null & pid=$!
            {{ read -r _ <&3; kill $pid; }} >/dev/null 2>&1 & watcher=$!
            {wait}
            wait $pid; status=$?; kill $watcher; printf '\\n{STATUS}%s\\n' $status; exit; }}\n"
        );
        let title = format!("remote: {}", command.lines().next().unwrap_or_default());
        let mut shell = host.as_caller(&self.prefix).arg("sh").titled(title).spawn();
        shell.write(&script);
        if ready.is_some() {
            shell.await_output(READY);
        }
        Job { shell }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        if !self.folder.is_empty() {
            // The remote may be why we are giving up.
            let _ = attempt(|| self.spawn(&self.host, &format!("rm -r {}", quote(&self.folder)), None).finish());
        }
    }
}

pub struct Job {
    pub shell: Running,
}

impl Job {
    /// Whether it succeeded, and its output.
    pub fn finish(mut self) -> (bool, String) {
        self.shell.await_output(STATUS);
        let output = self.shell.finish().stdout;
        (output.contains(&format!("{STATUS}0\n")), output)
    }
}
