//! The commands that give a cluster's nodes another release, or a fresh state.

use std::{io, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};
use kiln_spec::name::NodeName;

use super::{ChangeArgs, duration};
use crate::cluster::upgrade::{self, Allowed, Goal, Options, Pace};

#[derive(Subcommand)]
pub enum Command {
    /// Take the nodes to the releases that the cluster file names
    Upgrade {
        /// Then also wipe each node's state
        #[arg(long)]
        reimage: bool,
        /// Also wipe local volumes that are on state
        #[arg(long, requires = "reimage")]
        destroy_volumes: bool,
        /// Take releases without a signature, in a cluster that has no `trusted_keys`
        #[arg(long)]
        allow_unsigned: bool,
        /// Give a node another profile that lacks some of its layers
        #[arg(long)]
        allow_dropped_layers: bool,
        #[command(flatten)]
        rolling: Rolling,
    },
    /// Take the nodes of the last upgrade back to the release in their other slot
    Rollback {
        #[command(flatten)]
        rolling: Rolling,
    },
    /// Wipe a node's state; it comes back under its name, with its data disks
    Reimage {
        node: NodeName,
        /// Also wipe local volumes that are on state
        #[arg(long)]
        destroy_volumes: bool,
        #[command(flatten)]
        shared: Shared,
    },
}

#[derive(Args)]
pub struct Rolling {
    /// Only this node
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    node: Vec<NodeName>,
    /// Only the nodes of this group
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    group: Vec<String>,
    /// How many workers restart at once
    #[arg(long, value_name = "COUNT", default_value = "1")]
    max_unavailable: NonZeroUsize,
    /// Try a release again that has failed
    #[arg(long)]
    retry: bool,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
pub struct Shared {
    /// Only show the plan
    #[arg(long)]
    dry_run: bool,
    /// How long a node has to become Ready, before it falls back
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = duration)]
    timeout: Duration,
    /// How long a drain may wait for pods and their disruption budgets
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    drain_timeout: Duration,
    /// Also delete pods that have no controller, or that a disruption budget holds
    #[arg(long)]
    force: bool,
    /// Where the etcd snapshot goes [default: .kiln/ beside the cluster file]
    #[arg(long, value_name = "FILE")]
    snapshot: Option<PathBuf>,
    #[command(flatten)]
    change: ChangeArgs,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let (goal, allowed, destroy_volumes, rolling) = match self {
            Self::Upgrade { reimage, destroy_volumes, allow_unsigned, allow_dropped_layers, rolling } => {
                let allowed = Allowed { unsigned: allow_unsigned, dropped_layers: allow_dropped_layers, retry: false };
                (Goal::Upgrade { reimage }, allowed, destroy_volumes, rolling)
            }
            Self::Rollback { rolling } => (Goal::Rollback, Allowed::default(), false, rolling),
            Self::Reimage { node, destroy_volumes, shared } => {
                let alone = Rolling {
                    node: vec![node],
                    group: Vec::new(),
                    max_unavailable: NonZeroUsize::MIN,
                    retry: false,
                    shared,
                };
                (Goal::Reimage, Allowed::default(), destroy_volumes, alone)
            }
        };
        let Rolling { node: nodes, group: groups, max_unavailable, retry, shared } = rolling;
        let Shared { dry_run, timeout: trial, drain_timeout: drain, force, snapshot, change } = shared;
        let ChangeArgs { revision, yes, fleet } = change;
        let options = Options {
            goal,
            nodes,
            groups,
            allowed: Allowed { retry, ..allowed },
            destroy_volumes,
            dry_run,
            pace: Pace { max_unavailable: max_unavailable.get(), trial, drain, force },
            snapshot,
            revision,
            consent: yes.consent(),
        };
        upgrade::run(&fleet.open()?, &options, &mut io::stdout())
    }
}
