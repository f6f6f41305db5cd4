//! Where the steps stand, for the console and for `kiln status`.

use std::{
    collections::BTreeMap,
    fmt::Display,
    io::{self, Write},
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::Result;
use kiln_spec::status::Step;

use super::threads::lock;

/// A wait that is shorter is not worth a line.
const SHORT_WAIT: Duration = Duration::from_secs(3);
const REPEAT: Duration = Duration::from_mins(1);

/// Writes to the journal and the console.
pub fn say(what: impl Display) {
    io::stderr().write_all(format!("{what}\n").as_bytes()).ok();
}

/// Says a thing when it is new, and once a minute while it lasts.
#[derive(Default)]
pub struct Notice(Option<(String, Instant)>);

impl Notice {
    pub fn say(&mut self, what: &str, suffix: impl Display) {
        if self.0.as_ref().is_none_or(|(said, when)| said != what || when.elapsed() > REPEAT) {
            say(format_args!("{what}{suffix}"));
            self.0 = Some((what.to_owned(), Instant::now()));
        }
    }
}

#[derive(Default)]
pub struct Progress(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    pass: u64,
    /// The last pass that ran to its end.
    finished: u64,
    steps: Vec<(Step, Instant)>,
    /// What fails without holding up a step.
    troubles: BTreeMap<&'static str, String>,
    notice: Notice,
}

pub struct Report {
    pub is_done: bool,
    pub step: String,
    pub error: Option<String>,
    pub steps: Vec<Step>,
}

impl Inner {
    /// Upkeep that finds nothing to do goes unseen.
    fn is_upkeep(&self) -> bool {
        self.finished == self.pass
    }

    fn step(&mut self, name: &str) -> Option<&mut (Step, Instant)> {
        self.steps.iter_mut().find(|(step, _)| step.name == name)
    }
}

impl Progress {
    pub fn begin(&self, pass: u64) {
        let mut inner = lock(&self.0);
        inner.pass = pass;
        inner.steps.clear();
    }

    pub fn start(&self, name: &str) {
        let mut inner = lock(&self.0);
        inner.steps.push((Step { name: name.to_owned(), seconds: None, error: None }, Instant::now()));
        if !inner.is_upkeep() {
            say(format_args!("step {name}"));
        }
    }

    pub fn wait(&self, reason: &anyhow::Error, waited: Duration) {
        let inner = &mut *lock(&self.0);
        let running = inner.steps.iter_mut().find(|(step, _)| step.seconds.is_none());
        if let Some((step, _)) = running.filter(|_| waited > SHORT_WAIT) {
            step.error = Some(format!("{reason:#}"));
            inner.notice.say(&format!("step {} waits: {reason:#}", step.name), "");
        }
    }

    pub fn fail(&self, name: &str, error: &anyhow::Error, delay: Duration) {
        let mut inner = lock(&self.0);
        if let Some((step, _)) = inner.step(name) {
            step.error = Some(format!("{error:#}"));
        }
        say(format_args!("step {name} failed: {error:#}\nnext try in {} s", delay.as_secs()));
    }

    pub fn succeed(&self, name: &str) {
        if let Some((step, started)) = lock(&self.0).step(name) {
            step.seconds = Some((started.elapsed().as_secs_f64() * 100.0).round() / 100.0);
            step.error = None;
        }
    }

    pub fn finish(&self, pass: u64) {
        let mut inner = lock(&self.0);
        if !inner.is_upkeep() {
            say("all steps are done");
        }
        inner.finished = pass;
    }

    /// Whether this pass or a later one ran to its end.
    pub fn has_finished(&self, pass: u64) -> bool {
        lock(&self.0).finished >= pass
    }

    /// Keeps the outcome of work that no step waits for.
    pub fn note(&self, work: &'static str, outcome: Result<()>) {
        let mut inner = lock(&self.0);
        match outcome {
            Ok(()) => drop(inner.troubles.remove(work)),
            Err(error) => {
                let trouble = format!("{work}: {error:#}");
                if inner.troubles.insert(work, trouble.clone()).is_none() {
                    say(trouble);
                }
            }
        }
    }

    pub fn report(&self, pass: u64) -> Report {
        let inner = lock(&self.0);
        let steps: Vec<Step> = inner.steps.iter().map(|(step, _)| step.clone()).collect();
        let error = steps.iter().find_map(|step| step.error.clone());
        let is_done = inner.finished == pass && error.is_none();
        let running = steps.iter().find(|step| step.seconds.is_none()).or(steps.last());
        let step = if is_done { "done" } else { running.map_or("metadata", |step| &step.name) }.to_owned();
        Report { is_done, step, error: error.or_else(|| inner.troubles.values().next().cloned()), steps }
    }
}
