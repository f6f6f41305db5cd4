//! The commands on a cluster, and the arguments that they share.

mod change;
mod keys;
mod look;
pub mod metal;
mod upgrade;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use kiln_spec::{name::NodeName, net::Host};

use super::output::Yes;
use crate::cluster::{Fleet, Paths, Site};
pub use crate::document::duration;

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Keys(keys::Command),
    #[command(flatten)]
    Look(look::Command),
    #[command(flatten)]
    Change(change::Command),
    #[command(flatten)]
    Upgrade(upgrade::Command),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Keys(command) => command.run(),
            Self::Look(command) => command.run(),
            Self::Change(command) => command.run(),
            Self::Upgrade(command) => command.run(),
        }
    }
}

/// Which cluster.
#[derive(Args)]
pub struct ClusterArgs {
    /// The cluster file [default: cluster.toml]
    #[arg(short = 'c', long = "cluster", value_name = "FILE", global = true)]
    pub file: Option<PathBuf>,
    /// The cluster's secrets, or a credential [default: secrets/ beside the cluster file]
    #[arg(long, value_name = "PATH", env = "KILN_SECRETS", global = true)]
    pub secrets: Option<PathBuf>,
    #[arg(from_global)]
    repo: PathBuf,
}

impl ClusterArgs {
    /// With no `cluster.toml`, the one-node cluster of `kiln up`, if it has made one here.
    pub fn paths(&self) -> Paths {
        let (usual, local) = (PathBuf::from("cluster.toml"), Paths::default_local_file());
        let file = self.file.clone().unwrap_or(if !usual.exists() && local.exists() { local } else { usual });
        Paths { repository: self.repo.clone(), ..Paths::new(file, self.secrets.clone()) }
    }
}

/// For a command that makes a new revision of the cluster.
#[derive(Args)]
pub struct ChangeArgs {
    /// Take the file to hold all changes up to this revision of the cluster
    #[arg(long, value_name = "N")]
    revision: Option<u64>,
    #[command(flatten)]
    yes: Yes,
    #[command(flatten)]
    fleet: FleetArgs,
}

/// Which cluster, for a command that calls its agents.
#[derive(Args)]
pub struct FleetArgs {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Where a node is that uses DHCP, if no control plane can tell
    #[arg(long, value_name = "NODE=ADDRESS", value_parser = placement, global = true)]
    at: Vec<(NodeName, Host)>,
}

impl FleetArgs {
    fn open(self) -> Result<Fleet> {
        let mut fleet = Fleet::new(Site::open(self.cluster.paths())?)?;
        for (name, host) in self.at {
            fleet.place(name, host);
        }
        Ok(fleet)
    }
}

fn placement(text: &str) -> Result<(NodeName, Host)> {
    let (name, host) = text.split_once('=').context("write NODE=ADDRESS")?;
    Ok((name.parse()?, host.parse()?))
}
