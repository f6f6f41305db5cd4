//! Runs the image's own programs, cut off from the host.
//!
//! `kiln` starts itself twice. The keeper, in a user namespace, writes the tree to disk and reads the result back.
//! Its child, in namespaces of every other kind, makes that tree its root and runs the commands. Root and ordinary
//! users go the same way, so they get the same files.

mod enter;
mod keeper;
mod users;

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
    sync::OnceLock,
};

use anyhow::{Context, Result, anyhow, ensure};
use kiln_plumbing::process;
use serde::{Deserialize, Serialize};

pub use self::keeper::Scratch;
use crate::{
    cache::Cache,
    tree::{Damaged, Listing, Tree},
};

/// Where the commands see [`Job::inputs`].
pub const INPUTS: &str = "/run/kiln";
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Job {
    pub commands: Vec<Vec<String>>,
    pub env: BTreeMap<String, String>,
    /// Where the commands start, if not in `/`.
    pub directory: Option<String>,
    /// A folder of the host that the commands may read.
    pub inputs: Option<PathBuf>,
    /// The folder whose contents are the result.
    pub output: String,
    /// Makes `fsync` and its like do nothing. No 32-bit program can run then.
    pub skips_syncs: bool,
}

/// What the keeper is sent.
#[derive(Serialize, Deserialize)]
struct Order {
    cache: Cache,
    /// With none, the keeper only tidies up.
    work: Option<(Listing, Job)>,
}

#[derive(Serialize, Deserialize)]
enum Failure {
    Damaged(PathBuf),
    Other(String),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    Keeper,
    Enter,
}

static USED_CACHE: OnceLock<Cache> = OnceLock::new();

/// Where this process has had sandboxes, if it has had any.
pub fn used_cache() -> Option<Cache> {
    USED_CACHE.get().cloned()
}

pub fn required_tools() -> Vec<Result<()>> {
    let mut checks = vec![process::require("unshare", "util-linux", "to run package scripts in a sandbox")];
    if !rustix::process::geteuid().is_root() {
        checks.push(process::require("newuidmap", "uidmap", "to build without root"));
    }
    checks
}

/// The main function of the two inner processes.
pub fn serve(role: Role) -> Result<()> {
    match role {
        Role::Keeper => keeper::main(),
        Role::Enter => enter::main(),
    }
}

/// Runs `job` in a throwaway copy of `root`.
pub fn run(cache: &Cache, root: &Tree, job: Job) -> Result<Tree> {
    let mut root = root.clone();
    for entry in root.entries_mut() {
        // An archive can have owners beyond the namespace's ids. They show as `nobody`.
        (entry.uid, entry.gid) = (entry.uid.min(users::IDS - 1), entry.gid.min(users::IDS - 1));
    }
    Ok(cache.tree(send(&Order { cache: cache.clone(), work: Some((cache.keep(&root)?, job)) })?))
}

/// Deletes the trees of killed builds, whose files only a user namespace may touch.
pub fn tidy(cache: &Cache) -> Result<()> {
    if !crate::folder::list(&cache.scratch())?.is_empty() {
        process::require_all(required_tools())?;
        send(&Order { cache: cache.clone(), work: None })?;
    }
    Ok(())
}

fn send(order: &Order) -> Result<Listing> {
    USED_CACHE.get_or_init(|| order.cache.clone());
    let mut keeper = itself(&["--user", "--keep-caps", "--pid"], "keeper")?;
    // Out of Ctrl-C's reach, so that it ends only with its pipe.
    keeper.process_group(0);
    let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start unshare")?;
    // The keeper ends when this pipe closes, so it cannot outlive a killed `kiln`.
    let mut orders = keeper.stdin.take().context("no pipe to the sandbox")?;
    let mut answers = BufReader::new(keeper.stdout.take().context("no pipe from the sandbox")?);
    let mut answer = String::new();
    ensure!(
        answers.read_line(&mut answer)? > 0,
        "cannot make a user namespace\nhint: allow them on this host (sysctl user.max_user_namespaces)"
    );
    users::map(keeper.id())?;
    orders.write_all(&[serde_json::to_vec(order)?, b"\n".to_vec()].concat())?;
    answers.read_line(&mut answer)?;
    drop(orders);
    let status = keeper.wait()?;
    let result: Result<Listing, Failure> =
        serde_json::from_str(&answer).map_err(|_| anyhow!("the sandbox ended early ({status})"))?;
    result.map_err(|failure| match failure {
        Failure::Damaged(path) => io::Error::other(Damaged(path)).into(),
        Failure::Other(message) => anyhow!(message),
    })
}

/// This program as the first process of new `namespaces`.
fn itself(namespaces: &[&str], role: &str) -> Result<Command> {
    let mut command = Command::new("unshare");
    command.args(namespaces).arg("--kill-child").arg(std::env::current_exe()?).args(["sandbox", role]);
    Ok(command)
}
