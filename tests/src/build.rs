//! The executables that tests run: the `softverbs` command and C programs.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{env, fs, io};

/// The root of the checkout. Programs may be unable to read it: give them a [`Host::install`](crate::Host::install)ed
/// copy of what they need.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is inside the workspace")
}

/// The path in `variable`, for test input that cannot come with the project. Without it, this says that `what` went
/// unchecked, or fails under `CI=true`.
pub fn optional_input(variable: &str, what: &str) -> Option<PathBuf> {
    let path = env::var_os(variable).filter(|path| !path.is_empty());
    if path.is_none() {
        not_checked(what, &format!("{variable} is not set"));
    }
    path.map(PathBuf::from)
}

/// Says that `what` went unchecked, or fails under `CI=true`.
pub(crate) fn not_checked(what: &str, why: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "CI must check {what}, but {why}");
    // Written directly, because the test runner hides what passing tests print with `eprintln!`.
    writeln!(io::stderr(), "NOT CHECKED: {what} ({why})").expect("stderr is writable");
}

/// Whether `SOFTVERBS_TEST_FULL=1` asks for the sizes that take too long for every run.
pub fn is_full_size() -> bool {
    env::var("SOFTVERBS_TEST_FULL").as_deref() == Ok("1")
}

/// The prefix of an rdma-core release that is newer than the system's, such as conda-forge's.
pub fn newer_rdma_core() -> Option<PathBuf> {
    optional_input("SOFTVERBS_TEST_RDMA_CORE", "a newer rdma-core")
}

/// Cargo's output folder for the running profile, such as target/debug.
fn profile_folder() -> PathBuf {
    let mut folder = env::current_exe().expect("the running executable has a path");
    folder.pop();
    if folder.ends_with("deps") {
        folder.pop();
    }
    folder
}

/// The `softverbs` command: `$SOFTVERBS_TEST_BINARY`, or else a fresh build in the running profile.
pub(crate) fn softverbs() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(path) = env::var_os("SOFTVERBS_TEST_BINARY") {
            return path.into();
        }
        let folder = profile_folder();
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(repository()).args(["build", "--quiet", "--package", "softverbs"]);
        cargo.args(folder.ends_with("release").then_some("--release"));
        run_tool(&mut cargo);
        folder.join("softverbs")
    });
    &BINARY
}

/// Runs a helper outside any testbed.
pub(crate) fn run_tool(command: &mut Command) {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; tests/install-packages may help"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
}

/// A C program in the checkout, linked with libibverbs and librdmacm as far as it uses them.
#[derive(Clone, Debug)]
pub struct CProgram {
    /// The first names the program.
    sources: Vec<PathBuf>,
    flags: Vec<OsString>,
}

impl CProgram {
    /// `source` is a `.c` file or a folder of them, relative to the root of the checkout.
    pub fn new(source: impl AsRef<Path>) -> Self {
        Self { sources: vec![repository().join(source)], flags: Vec::new() }
    }

    /// Adds another source, given in the same way.
    pub fn with(mut self, source: impl AsRef<Path>) -> Self {
        self.sources.push(repository().join(source));
        self
    }

    /// Adds a compiler or linker flag.
    pub fn flag(mut self, flag: impl Into<OsString>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Builds against the rdma-core installed under `prefix` instead of the system's.
    pub fn rdma_core(self, prefix: &Path) -> Self {
        let prefix = prefix.display();
        self.flag(format!("-I{prefix}/include"))
            .flag(format!("-L{prefix}/lib"))
            .flag(format!("-Wl,-rpath,{prefix}/lib"))
    }

    /// The executable's name.
    pub fn name(&self) -> &OsStr {
        self.sources[0].file_stem().expect("the source has a name")
    }

    /// The program's `.c` files and the headers beside them, in a fixed order.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> = self.sources.iter().flat_map(|source| files_of(source)).collect();
        files.sort();
        files.dedup();
        files
    }

    /// The compiler's arguments, which follow the `.c` files.
    pub fn flags(&self) -> impl Iterator<Item = OsString> {
        let options = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-Wl,--as-needed"].map(OsString::from);
        options.into_iter().chain(self.flags.clone()).chain(["-lrdmacm", "-libverbs"].map(OsString::from))
    }

    /// Compiles it, unless the same text has been compiled with the same flags.
    pub(crate) fn build(&self) -> PathBuf {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);

        let files = self.files();
        let mut hasher = DefaultHasher::new();
        self.flags.hash(&mut hasher);
        files.iter().for_each(|file| fs::read(file).expect("the source is readable").hash(&mut hasher));
        let folder = profile_folder().join(format!("c/{:016x}", hasher.finish()));
        let executable = folder.join(self.name());
        if !executable.exists() {
            fs::create_dir_all(&folder).expect("the target folder is writable");
            // Another test process may be building it too, so it appears whole or not at all.
            let partial = folder.join(format!("partial.{}", std::process::id()));
            let sources = files.iter().filter(|file| has_extension(file, "c"));
            run_tool(Command::new("cc").arg("-o").arg(&partial).args(sources).args(self.flags()));
            fs::rename(partial, &executable).expect("the target folder is writable");
        }
        executable
    }
}

fn files_of(source: &Path) -> impl Iterator<Item = PathBuf> {
    let whole_folder = source.is_dir();
    let folder = if whole_folder { source } else { source.parent().expect("a file is in a folder") };
    fs::read_dir(folder)
        .unwrap_or_else(|error| panic!("{}: {error}", folder.display()))
        .map(|entry| entry.expect("the folder is readable").path())
        .filter(move |file| has_extension(file, "h") || file == source || whole_folder && has_extension(file, "c"))
}

fn has_extension(file: &Path, extension: &str) -> bool {
    file.extension().is_some_and(|found| found == extension)
}
