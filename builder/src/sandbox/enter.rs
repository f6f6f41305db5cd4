//! The process that makes a tree its root, and runs a job's commands in it.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::file;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};

use super::{INPUTS, Job, PATH};
use crate::tree::EPOCH;

const DEVICES: [&str; 5] = ["full", "null", "random", "urandom", "zero"];
const ENVIRONMENT: [(&str, &str); 6] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("HOME", "/root"),
    ("LC_ALL", "C.UTF-8"),
    ("PATH", PATH),
    ("SYSTEMD_OFFLINE", "1"),
    ("TZ", "UTC"),
];

pub fn main() -> Result<()> {
    let (root, job): (PathBuf, Job) = serde_json::from_reader(io::stdin().lock())?;
    change_root(&root, job.inputs.as_deref()).context("cannot set up the sandbox")?;
    if job.skips_syncs {
        skip_syncs().context("cannot set up the sandbox")?;
    }
    for words in &job.commands {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(job.directory.as_deref().unwrap_or("/")).stdin(Stdio::null());
        command.env_clear().envs(ENVIRONMENT).env("SOURCE_DATE_EPOCH", EPOCH.to_string()).envs(&job.env);
        let status = command.status().with_context(|| format!("cannot start {}", words[0]))?;
        ensure!(status.success(), "{} failed ({status})", words[0]);
    }
    Ok(())
}

/// dpkg waits for the disk thousands of times, whatever it is told, and the tree need not outlast a power cut.
fn skip_syncs() -> Result<()> {
    let calls = [libc::SYS_fsync, libc::SYS_fdatasync, libc::SYS_sync_file_range, libc::SYS_syncfs, libc::SYS_sync];
    let rules = calls.into_iter().map(|call| (call, Vec::new())).collect();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(0), TargetArch::x86_64)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

fn change_root(root: &Path, inputs: Option<&Path>) -> Result<()> {
    // No terminal of the user's to read from or type into.
    rustix::process::setsid()?;
    rustix::system::sethostname(b"kiln")?;
    mount_bind(root, root)?;
    env::set_current_dir(root)?;
    let plain = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", "proc", "proc", plain | MountFlags::RDONLY, None)?;
    for folder in ["dev", "run"] {
        mount("tmpfs", folder, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    }
    fs::create_dir("dev/shm")?;
    fs::create_dir("run/lock")?;
    for name in DEVICES {
        let place = Path::new("dev").join(name);
        File::create(&place)?;
        mount_bind(Path::new("/dev").join(name), place)?;
    }
    file::link_streams(Path::new("dev"))?;
    if let Some(inputs) = inputs {
        fs::create_dir(&INPUTS[1..])?;
        mount_bind(inputs, &INPUTS[1..])?;
    }
    rustix::process::pivot_root(".", ".")?;
    Ok(unmount(".", UnmountFlags::DETACH)?)
}
