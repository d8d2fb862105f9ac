//! Shell completions and the man page, both made from the command's definition.

use std::io::{self, Write};

use anyhow::Result;
use clap_complete::Shell;
use clap_mangen::Man;

pub fn print_completions(mut command: clap::Command, shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "softverbs", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// One page, with a section for each subcommand.
pub fn print_man_page(command: clap::Command) -> Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let out = &mut io::stdout().lock();
    let page = Man::new(command.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        writeln!(out, ".SH SOFTVERBS {}", subcommand.get_name().to_uppercase())?;
        let (page, mut text) = (Man::new(subcommand.clone()), Vec::new());
        page.render_synopsis_section(&mut text)?;
        page.render_description_section(&mut text)?;
        page.render_options_section(&mut text)?;
        for line in String::from_utf8(text)?.lines() {
            writeln!(out, "{}", if line.starts_with(".SH ") { ".PP" } else { line })?;
        }
    }
    Ok(page.render_version_section(out)?)
}
