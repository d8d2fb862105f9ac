//! A testbed's temporary folder: its programs' executables, home and output.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use tempfile::TempDir;

use crate::build::{self, run_tool};
use crate::namespace::{STRANGER, other_user};

/// How much of each stream a failure shows.
const SHOWN_LINES: usize = 60;

pub(crate) struct Scratch {
    folder: TempDir,
    softverbs: OnceLock<PathBuf>,
    transcripts: Mutex<Vec<Transcript>>,
}

impl Scratch {
    pub(crate) fn new() -> Self {
        // Not $TMPDIR, which may be closed to the user that programs run as.
        let folder = TempDir::with_prefix_in("softverbs-test-", "/tmp").expect("/tmp is writable");
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).expect("the folder is ours");
        let scratch = Self { folder, softverbs: OnceLock::new(), transcripts: Mutex::default() };
        for folder in [scratch.home(), scratch.bin()] {
            fs::create_dir(&folder).expect("the folder is ours");
            fs::set_permissions(&folder, Permissions::from_mode(0o755)).expect("the folder is ours");
        }
        chown(scratch.home(), other_user(), other_user()).expect("the folder is ours");
        scratch
    }

    pub(crate) fn home(&self) -> PathBuf {
        self.folder.path().join("home")
    }

    pub(crate) fn strangers_home(&self) -> PathBuf {
        let home = self.folder.path().join("stranger");
        fs::create_dir_all(&home).and_then(|()| chown(&home, Some(STRANGER), Some(STRANGER))).expect("we are root");
        fs::set_permissions(&home, Permissions::from_mode(0o755)).expect("we are root");
        home
    }

    pub(crate) fn bin(&self) -> PathBuf {
        self.folder.path().join("bin")
    }

    pub(crate) fn install(&self, file: &Path) -> PathBuf {
        // Copied by another process: were the file open for writing here, a concurrent fork would make it unrunnable.
        run_tool(Command::new("install").args(["--compare", "--mode=755"]).arg(file).arg(self.bin()));
        self.bin().join(file.file_name().expect("a file has a name"))
    }

    pub(crate) fn softverbs(&self) -> &Path {
        self.softverbs.get_or_init(|| self.install(build::softverbs()))
    }

    pub(crate) fn new_transcript(&self, title: String) -> Transcript {
        let mut transcripts = self.transcripts.lock().expect("nothing panics under this lock");
        let path = |stream| self.folder.path().join(format!("{}.{stream}", transcripts.len()));
        let transcript = Transcript { title, stdout: Stream(path("stdout")), stderr: Stream(path("stderr")) };
        transcripts.push(transcript.clone());
        transcript
    }

    /// The end of what each program has written.
    pub(crate) fn report(&self) -> String {
        let mut report = String::new();
        for transcript in self.transcripts.lock().expect("nothing panics under this lock").iter() {
            report += &format!("==== {}\n", transcript.title);
            for (mark, stream) in [('|', &transcript.stdout), ('!', &transcript.stderr)] {
                let text = stream.read();
                let hidden = text.lines().count().saturating_sub(SHOWN_LINES);
                if hidden > 0 {
                    report += &format!("{mark} ({hidden} earlier lines)\n");
                }
                report.extend(text.lines().skip(hidden).map(|line| format!("{mark} {line}\n")));
            }
        }
        report
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprint!("{}", self.report());
        }
    }
}

#[derive(Clone)]
pub(crate) struct Transcript {
    pub(crate) title: String,
    pub(crate) stdout: Stream,
    pub(crate) stderr: Stream,
}

/// Output goes to a file, so that a program never waits for a reader.
#[derive(Clone)]
pub(crate) struct Stream(PathBuf);

impl Stream {
    pub(crate) fn create(&self) -> File {
        File::options().append(true).create_new(true).open(&self.0).expect("the folder is ours")
    }

    pub(crate) fn read(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.0).unwrap_or_default()).into_owned()
    }
}
