//! What the agent's threads share, and the view of it that one pass or request works with.

use std::{
    net::IpAddr,
    ops::Deref,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use kiln_plumbing::{file, wire::Client};
use kiln_spec::{
    api::Reason,
    metadata::{ClusterKeys, ClusterSettings, Identity, Metadata, NodeSettings},
    name::{NodeName, Role},
    net::{API_SERVER_PORT, Endpoint, Host},
    release::{CONTENTS_PATH, Contents},
    status::Standing,
    text::Secret,
};

use super::{
    gpu::findings::Findings,
    host::link::Link,
    kube::{
        client::{Api, Clients, LOOPBACK},
        object::Nodes,
    },
    paths::CLIENT,
    progress::Progress,
    state::Store,
    threads::{at_once, lock},
};
use crate::platform::Platform;

pub struct Agent {
    pub platform: Platform,
    pub release: Contents,
    pub machine_id: String,
    pub boot_id: String,
    pub state: Store,
    pub progress: Progress,
    pub clients: Clients,
    /// Calls other agents.
    pub caller: Client,
    pub nodes: Nodes,
    pub gpus: Findings,
    pub link: Mutex<Link>,
    pub trial: Mutex<Trial>,
    current: Mutex<Current>,
    changed: Condvar,
    /// Held by a pass, or by a request that must not run beside one.
    turn: Mutex<()>,
}

struct Current {
    metadata: Arc<Metadata>,
    /// A pass ends early once this has moved on.
    pass: u64,
    /// How many requests wait for the turn.
    waiting: usize,
}

impl Agent {
    pub fn new(platform: Platform, metadata: Metadata, state: Store) -> Result<Self> {
        Ok(Self {
            platform,
            release: serde_json::from_slice(&file::read(CONTENTS_PATH)?).context(CONTENTS_PATH)?,
            machine_id: file::read_text("/etc/machine-id")?.trim().to_owned(),
            boot_id: file::read_text("/proc/sys/kernel/random/boot_id")?.trim().to_owned(),
            state,
            progress: Progress::default(),
            clients: Clients::new(&metadata).context("the cluster's keys in the metadata are damaged")?,
            caller: Client::new(&metadata.identity).context("the node's identity in the metadata is damaged")?,
            nodes: Nodes::default(),
            gpus: Findings::default(),
            link: Mutex::default(),
            trial: Mutex::default(),
            current: Mutex::new(Current { metadata: metadata.into(), pass: 1, waiting: 0 }),
            changed: Condvar::new(),
            turn: Mutex::new(()),
        })
    }

    pub fn node(&'static self) -> Node {
        let current = lock(&self.current);
        Node { agent: self, metadata: current.metadata.clone(), pass: current.pass }
    }

    pub fn next_pass(&'static self) -> (MutexGuard<'static, ()>, Node) {
        loop {
            drop(self.changed.wait_while(lock(&self.current), |current| current.waiting > 0));
            let (turn, node) = (lock(&self.turn), self.node());
            if lock(&self.current).waiting == 0 {
                self.progress.begin(node.pass);
                return (turn, node);
            }
        }
    }

    /// Ends the running pass, and has the next one use `metadata`.
    pub fn switch_to(&self, metadata: Arc<Metadata>) {
        self.interrupt(|current| current.metadata = metadata);
    }

    /// Ends the running pass, does `work`, and lets the next pass begin.
    pub fn between_passes<T>(&self, work: impl FnOnce() -> T) -> T {
        self.interrupt(|current| current.waiting += 1);
        let _turn = lock(&self.turn);
        let outcome = work();
        self.interrupt(|current| current.waiting -= 1);
        outcome
    }

    fn interrupt(&self, change: impl FnOnce(&mut Current)) {
        let mut current = lock(&self.current);
        change(&mut current);
        current.pass += 1;
        self.changed.notify_all();
    }

    pub fn standing(&self) -> Standing {
        self.state.read(|state| state.standing)
    }

    pub fn set_standing(&self, standing: Standing) -> Result<()> {
        self.state.update(|state| state.standing = standing)
    }

    pub fn link(&self) -> Link {
        lock(&self.link).clone()
    }

    /// The node's address in the cluster's main family.
    pub fn ip(&self) -> Result<IpAddr> {
        lock(&self.link).addresses.first().copied().context("the node has no address yet")
    }
}

/// The agent, with the metadata as it was when a pass or a request began.
pub struct Node {
    pub agent: &'static Agent,
    pub metadata: Arc<Metadata>,
    pub pass: u64,
}

impl Deref for Node {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        self.agent
    }
}

type Step = fn(&Node) -> Result<()>;

impl Node {
    pub fn settings(&self) -> &NodeSettings {
        &self.metadata.settings.node
    }

    pub fn cluster(&self) -> &ClusterSettings {
        &self.metadata.settings.cluster
    }

    pub fn name(&self) -> &NodeName {
        &self.settings().name
    }

    pub fn is_control_plane(&self) -> bool {
        self.settings().role == Role::ControlPlane
    }

    pub fn keys(&self) -> Result<&ClusterKeys> {
        let refusal = || Reason::Unavailable.because(format!("{} is not a control plane", self.name()));
        Ok(self.metadata.keys.as_ref().ok_or_else(refusal)?)
    }

    /// Where the cluster's API is reached.
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.cluster().api_endpoint().map_or_else(|| Ok(Host::Ip(self.ip()?).with_port(API_SERVER_PORT)), Ok)
    }

    /// Sleeps, and fails as soon as the pass is interrupted.
    pub fn pause(&self, time: Duration) -> Result<()> {
        let waited = self.changed.wait_timeout_while(lock(&self.current), time, |current| current.pass == self.pass);
        ensure!(waited.unwrap_or_else(PoisonError::into_inner).0.pass == self.pass, "the pass was interrupted");
        Ok(())
    }

    /// Runs a step until it succeeds, ever more slowly.
    pub fn step(&self, name: &'static str, step: Step) -> Result<()> {
        self.steps_at_once([(name, step)])
    }

    /// Only the first of them may wait for something: the console shows a wait under its name.
    pub fn steps_at_once<const N: usize>(&self, steps: [(&'static str, Step); N]) -> Result<()> {
        self.pause(Duration::ZERO)?;
        for (name, _) in steps {
            self.progress.start(name);
        }
        at_once(&steps, |&(name, step)| self.persist(name, step)).into_iter().collect()
    }

    fn persist(&self, name: &'static str, step: Step) -> Result<()> {
        let mut delay = Duration::from_secs(1);
        while let Err(error) = step(self) {
            self.pause(Duration::ZERO)?;
            self.progress.fail(name, &error, delay);
            self.pause(delay)?;
            delay = (delay * 2).min(Duration::from_secs(30));
        }
        self.progress.succeed(name);
        Ok(())
    }

    /// Polls for what is expected to take a while. Its error is what the running step is shown to wait for.
    pub fn until<T>(&self, mut look: impl FnMut() -> Result<T>) -> Result<T> {
        let since = Instant::now();
        loop {
            match look() {
                Ok(found) => return Ok(found),
                Err(reason) => self.progress.wait(&reason, since.elapsed()),
            }
            self.pause((since.elapsed() / 20).clamp(Duration::from_millis(100), Duration::from_secs(2)))?;
        }
    }

    /// Like [`Node::until`], but gives up after `limit`.
    pub fn within<T>(&self, limit: Duration, mut look: impl FnMut() -> Result<T>) -> Result<T> {
        let since = Instant::now();
        self.until(|| match look() {
            Err(reason) if since.elapsed() < limit => bail!(reason),
            outcome => Ok(outcome),
        })?
    }
}

fn identity(node: &Node) -> Result<Identity> {
    let both = file::read_text(CLIENT).context("the kubelet has no certificate yet")?;
    Ok(Identity { ca: node.metadata.kubernetes_ca.clone(), certificate: both.clone(), key: Secret(both) })
}

impl Node {
    /// A control plane's own API server, or the one that a worker's kubelet uses.
    pub fn api(&self) -> Result<Api> {
        let local = || Ok(Host::Ip(LOOPBACK).with_port(API_SERVER_PORT));
        self.api_at(if self.is_control_plane() { local() } else { self.endpoint() }?)
    }

    pub fn api_at(&self, endpoint: Endpoint) -> Result<Api> {
        self.clients.api_at(endpoint, || identity(self))
    }
}

/// Settings are on trial until they are written to `state`, so a power cut takes them back too.
#[derive(Default)]
pub struct Trial {
    /// What is on trial, and what the node goes back to.
    pub open: Option<(Arc<Metadata>, Arc<Metadata>)>,
    /// Whether the node fetched them, and so confirms them itself.
    pub is_fetched: bool,
    pub taken_back: Option<u64>,
    pub needs_reboot: Vec<String>,
}
