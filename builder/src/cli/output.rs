//! Data on stdout, and questions on the terminal.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use anyhow::{Result, ensure};
use clap::Args;

use crate::cluster::Consent;

/// A line of data. A reader that has seen enough, such as `head`, is no error.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

pub fn print_table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    print(crate::table::render(headings, rows))
}

/// Where a log goes: to stdout as it is, or with each line as a JSON object.
pub fn log(json: bool) -> Box<dyn Write + Send> {
    if json { Box::new(JsonLines(Vec::new())) } else { Box::new(io::stdout()) }
}

/// With the line that has not ended yet.
struct JsonLines(Vec<u8>);

impl JsonLines {
    fn end_line(&mut self) -> io::Result<()> {
        let line = std::mem::take(&mut self.0);
        writeln!(io::stdout(), "{}", serde_json::json!({ "line": String::from_utf8_lossy(line.trim_ascii_end()) }))
    }
}

impl Write for JsonLines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.0.extend(part);
            if part.ends_with(b"\n") {
                self.end_line()?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

impl Drop for JsonLines {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.end_line().ok();
        }
    }
}

#[derive(Args)]
pub struct Yes {
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

impl Yes {
    pub fn consent(&self) -> Consent {
        if self.yes { Consent::Given } else { Consent::Ask(ask) }
    }
}

fn ask(question: &str) -> Result<()> {
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask on: {question}\nhint: give `--yes`");
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was changed");
    Ok(())
}
