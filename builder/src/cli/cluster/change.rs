//! The commands that change a running cluster.

use std::{io, path::PathBuf};

use anyhow::Result;
use clap::Subcommand;
use kiln_spec::name::{AddonName, NodeName};

use super::{ChangeArgs, FleetArgs};
use crate::{
    cli::output::Yes,
    cluster::{Fleet, apply, etcd, remove},
};

#[derive(Subcommand)]
pub enum Command {
    /// Carry a changed cluster file to the running nodes
    Apply {
        /// Only show the plan
        #[arg(long)]
        dry_run: bool,
        /// If Kubernetes is down, change the nodes without the cluster's lock
        #[arg(long)]
        force: bool,
        /// Also delete the CRDs, volumes and namespaces of this addon, which is off the list
        #[arg(long, value_name = "ADDON")]
        purge: Vec<AddonName>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Drain a node, live or dead, take it out of the cluster and end its access
    Remove {
        node: NodeName,
        /// Also delete pods that have no controller, or that a disruption budget holds
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Back up and restore the cluster's data
    Etcd {
        #[command(subcommand)]
        command: EtcdCommand,
        #[command(flatten)]
        fleet: FleetArgs,
    },
}

#[derive(Subcommand)]
pub enum EtcdCommand {
    /// Write a snapshot
    Backup {
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Start the cluster anew from a snapshot
    Restore {
        snapshot: PathBuf,
        /// The control plane to start from [default: the first that answers]
        #[arg(long)]
        node: Option<NodeName>,
        /// Also if control planes still hold the cluster, whose newer data is then lost
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        yes: Yes,
    },
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Apply { dry_run, force, purge, change: ChangeArgs { revision, yes, fleet } } => {
                let options = apply::Options { dry_run, revision, force, purge, consent: yes.consent() };
                apply::run(&fleet.open()?, &options, &mut io::stdout())
            }
            Self::Remove { node, force, change: ChangeArgs { revision, yes, fleet } } => {
                remove::run(&fleet.open()?, &node, &remove::Options { revision, force, consent: yes.consent() })
            }
            Self::Etcd { command, fleet } => command.run(&fleet.open()?),
        }
    }
}

impl EtcdCommand {
    fn run(self, fleet: &Fleet) -> Result<()> {
        match self {
            Self::Backup { output } => {
                fleet.site.paths.check_output(&output).and_then(|()| etcd::backup(fleet, &output))
            }
            Self::Restore { snapshot, node, force, yes } => {
                etcd::restore(fleet, &snapshot, &etcd::Restore { node, force, consent: yes.consent() })
            }
        }
    }
}
