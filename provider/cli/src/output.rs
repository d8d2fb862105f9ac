//! Lines that accompany a command's work. A closed or full stream neither stops that work nor changes its status.

use std::fmt::Display;
use std::io::{self, Write};

/// On stdout.
pub fn report(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// On stderr, under the command's name.
pub fn complain(line: impl Display) {
    let _ = writeln!(io::stderr(), "softverbs: {line}");
}
