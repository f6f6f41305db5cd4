//! One line that tells whoever stands at the machine, or watches its serial port, where it is.

use crate::{boot::machine::console, hardware::firmware};

/// What is not yet known is empty.
#[derive(Clone, Default, PartialEq)]
pub struct Status {
    pub name: String,
    pub address: String,
    pub release: String,
    pub step: String,
    pub error: Option<String>,
}

pub struct Screen {
    shown: Status,
    firmware: firmware::Watch,
}

impl Screen {
    pub fn new() -> Self {
        Self { shown: Status::default(), firmware: firmware::Watch::start() }
    }

    /// Prints what has changed.
    pub fn show(&mut self, status: &Status) {
        self.firmware.warnings().iter().for_each(console::say);
        if *status != self.shown {
            let Status { name, address, release, step, error } = status;
            let [name, address, release] = [name, address, release].map(|it| if it.is_empty() { "-" } else { it });
            let error = error.as_ref().map_or_default(|error| format!(" | last error: {error}"));
            console::say(format_args!("node {name} | address {address} | release {release} | step {step}{error}"));
            self.shown = status.clone();
        }
    }
}
