//! The operator's side of a cluster: its file, its keys, each node's metadata, and the calls to the agents.

mod addons;
pub mod apply;
pub mod etcd;
mod file;
pub mod fleet;
pub mod kubeconfig;
pub mod ledger;
mod lock;
mod paths;
pub mod reach;
pub mod remove;
pub mod secrets;
pub mod seed;
mod settings;
mod site;
pub mod status;
pub mod upgrade;

use std::path::Path;

use anyhow::Result;
pub use file::{Cluster, Node, PodNetwork, is_cluster_file};
pub use fleet::Fleet;
pub use paths::Paths;
pub use secrets::Secrets;
pub use site::Site;

use crate::{document::Document, progress};

/// The `cluster.toml` that `kiln new` writes.
pub const STARTER: &str = include_str!("starter.toml");

#[derive(Clone, Copy)]
pub enum Consent {
    Given,
    Ask(fn(&str) -> Result<()>),
}

impl Consent {
    /// Fails unless the user agrees, or did so beforehand.
    pub fn obtain(self, question: &str) -> Result<()> {
        match self {
            Self::Given => Ok(()),
            Self::Ask(ask) => ask(question),
        }
    }
}

/// Reads a cluster file that lies in `folder`, and warns of what is allowed but probably not meant.
pub fn check(document: &Document, folder: &Path) -> Result<Cluster> {
    let cluster = Cluster::parse(document, folder)?;
    cluster.warnings().iter().for_each(progress::warn);
    Ok(cluster)
}

/// Who runs this `kiln`, for certificates and for a colleague who finds the lock taken.
pub fn operator_name() -> String {
    let user = std::env::var("USER").unwrap_or_else(|_| "kiln".into());
    format!("{user}@{}", rustix::system::uname().nodename().to_string_lossy())
}
