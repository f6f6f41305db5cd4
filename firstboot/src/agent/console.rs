//! Keeps a machine's screen and serial port up to date.

use std::{thread, time::Duration};

use kiln_spec::release::{CONTENTS_PATH, Contents};

use super::{node::Agent, text::joined};
use crate::{
    platform::Platform,
    screen::{Screen, Status},
};

const LOOK: Duration = Duration::from_secs(1);

/// A container has neither.
pub struct Console(Option<Screen>);

impl Console {
    pub fn new(platform: Platform) -> Self {
        Self((platform == Platform::Machine).then(Screen::new))
    }

    pub fn show_search(&mut self, error: &anyhow::Error) {
        let contents = std::fs::read(CONTENTS_PATH).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let (release, error) = (contents.as_ref().map_or_default(label), Some(format!("{error:#}")));
        if let Some(screen) = &mut self.0 {
            screen.show(&Status { release, step: "metadata".into(), error, ..Status::default() });
        }
    }

    pub fn follow(self, agent: &'static Agent) {
        let Some(mut screen) = self.0 else { return };
        loop {
            let node = agent.node();
            let (report, address) = (agent.progress.report(node.pass), joined(agent.link().addresses, ", "));
            let (name, release) = (node.name().to_string(), label(&agent.release));
            screen.show(&Status { name, address, release, step: report.step, error: report.error });
            thread::sleep(LOOK);
        }
    }
}

fn label(release: &Contents) -> String {
    format!("{}:{}", release.name, release.version)
}
