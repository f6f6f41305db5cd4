//! The commands that run a cluster on this machine.

use std::{collections::BTreeMap, ffi::OsString, io::Write, path::PathBuf, thread, time::Duration};

use anyhow::Result;
use clap::Subcommand;
use kiln_plumbing::file;
use kiln_spec::name::NodeName;

use super::{
    Repo,
    cluster::{ClusterArgs, duration},
    output::{self, Yes},
    print, print_json, print_table,
};
use crate::{
    cluster::Paths,
    local::{self, Console, Lab, Machine, Watch},
    progress,
};

#[derive(Subcommand)]
pub enum Command {
    /// Run the cluster on this machine, and return when it is Ready
    ///
    /// With no cluster.toml, it runs one node of the default profile. Run again, it starts the nodes that are off, with
    /// their data.
    Up {
        #[command(flatten)]
        options: local::Options,
        /// Return as soon as the machines are on
        #[arg(long)]
        no_wait: bool,
        /// How long to wait [default: 10m, and 40m under emulation]
        #[arg(long, value_parser = duration, value_name = "TIME")]
        timeout: Option<Duration>,
        #[command(flatten)]
        cluster: ClusterArgs,
    },
    /// Remove the local cluster, with its machines and all their data
    Down {
        #[command(flatten)]
        yes: Yes,
        #[command(flatten)]
        cluster: ClusterArgs,
    },
    /// Handle the machines of the local cluster
    Machine {
        #[command(subcommand)]
        command: MachineCommand,
        #[command(flatten)]
        cluster: ClusterArgs,
    },
    /// How `kiln up` runs what stays behind
    #[command(hide = true, name = local::DAEMON_COMMAND)]
    Serve { role: local::Role, folder: PathBuf },
}

#[derive(Subcommand)]
pub enum MachineCommand {
    /// Show which machines there are, and which are on
    List {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Run a command as root in a machine, and end with its exit status
    Exec {
        node: NodeName,
        /// Pass stdin on
        #[arg(long, short = 'i')]
        stdin: bool,
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    /// Print what a machine's console has shown
    Console {
        node: NodeName,
        /// Go on until the machine is off
        #[arg(long, short)]
        follow: bool,
        /// Print each line as a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Cut the power. `kiln up` switches it on again
    Off {
        #[arg(required = true)]
        nodes: Vec<NodeName>,
    },
    /// Cut the power and erase the disk. `kiln up` starts it as a new machine
    Wipe {
        #[arg(required = true)]
        nodes: Vec<NodeName>,
        #[command(flatten)]
        yes: Yes,
    },
    /// Cut a machine off from the network, also across power cuts
    Unplug { node: NodeName },
    /// Connect it again
    Plug { node: NodeName },
}

impl Command {
    pub fn run(self, repo: &Repo) -> Result<()> {
        match self {
            Self::Up { options, no_wait, timeout, cluster } => {
                let default = Paths::default_local_file();
                if cluster.file.is_none() && !cluster.paths().file.exists() {
                    progress::say("There is no cluster.toml here, so this is one node of the default profile");
                    file::write(default, 0o644, local::DEFAULT_CLUSTER)?;
                }
                let lab = Lab::open(cluster.paths())?;
                let watch = Watch::new(&lab)?;
                let started = local::start(&lab, &repo.repo, &options)?;
                let kubeconfig = started.kubeconfig.clone();
                if !no_wait {
                    print(watch.until_ready(started, timeout)?.to_string())?;
                }
                print(format_args!("The kubeconfig is {}", kubeconfig.display()))
            }
            Self::Down { yes, cluster } => {
                let lab = Lab::open(cluster.paths())?;
                let machines = lab.machines()?;
                confirm_erasing(&machines, &yes)?;
                lab.destroy()?;
                let names: Vec<String> = machines.iter().map(Machine::name).collect();
                progress::say(if names.is_empty() {
                    "There is no local cluster here".to_owned()
                } else {
                    format!("Removed the local cluster, with {}", names.join(", "))
                });
                Ok(())
            }
            Self::Machine { command, cluster } => command.run(&Lab::open(cluster.paths())?),
            Self::Serve { role, folder } => local::serve(role, &folder),
        }
    }
}

impl MachineCommand {
    fn run(self, lab: &Lab) -> Result<()> {
        let find_all = |nodes: &[NodeName]| nodes.iter().map(|node| lab.find(node)).collect::<Result<Vec<_>>>();
        match self {
            Self::List { json } => {
                let row = |machine: &Machine| {
                    let driver = machine.installed().map_or("blank".to_owned(), |driver| driver.to_string());
                    let power = if machine.is_on()? { "on" } else { "off" };
                    let link = if machine.is_unplugged() { "unplugged" } else { "plugged" };
                    Ok([machine.name(), driver, power.to_owned(), link.to_owned()])
                };
                let rows = lab.machines()?.iter().map(row).collect::<Result<Vec<_>>>()?;
                if json {
                    let entry = |row| ["name", "kind", "power", "link"].iter().zip(row).collect::<BTreeMap<_, _>>();
                    return print_json(&rows.iter().map(entry).collect::<Vec<_>>());
                }
                print_table(["MACHINE", "KIND", "POWER", "LINK"], rows)
            }
            Self::Exec { node, stdin, command } => std::process::exit(lab.find(&node)?.exec(&command, stdin)?.into()),
            Self::Console { node, follow, json } => {
                let machine = lab.find(&node)?;
                let (mut console, mut out) = (Console::from_start(machine.console()), output::log(json));
                // A reader that has seen enough is no error.
                while out.write_all(console.new_lines().as_bytes()).is_ok() && follow && machine.is_on()? {
                    thread::sleep(Duration::from_millis(100));
                }
                Ok(())
            }
            Self::Off { nodes } => lab.each(&find_all(&nodes)?, Machine::power_off),
            Self::Wipe { nodes, yes } => {
                let machines = find_all(&nodes)?;
                confirm_erasing(&machines, &yes)?;
                lab.each(&machines, Machine::wipe)
            }
            Self::Unplug { node } => lab.each(&[lab.find(&node)?], |machine| machine.plug(false)),
            Self::Plug { node } => lab.each(&[lab.find(&node)?], |machine| machine.plug(true)),
        }
    }
}

fn confirm_erasing(machines: &[Machine], yes: &Yes) -> Result<()> {
    let names: Vec<String> =
        machines.iter().filter(|machine| machine.installed().is_some()).map(Machine::name).collect();
    if names.is_empty() {
        return Ok(());
    }
    yes.consent()
        .obtain(&format!("This erases all data of {}; `kiln machine off` would keep it. Go on?", names.join(", ")))
}
