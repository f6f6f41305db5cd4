//! The container driver: a release's blobs, started by its own `kiln-node` in namespaces of their own.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::{
        fd::{FromRawFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command},
    ptr, thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kiln_plumbing::{
    file, pki,
    process::{self, Run},
};
use kiln_spec::{
    container::{COMMAND, FORMAT, REBOOT_STATUS, Start},
    release::{AGENT_PATH, LayerKind},
};
use rustix::{
    io::FdFlags,
    mount::{MountFlags, MountPropagationFlags},
    thread::UnshareFlags,
};

use super::{
    cgroup,
    daemon::{self, Life},
    disk::Chosen,
    machine::{Machine, STATE},
    namespace,
    port::Port,
    store,
};

/// In the machine's folder.
const CGROUPS: &str = "cgroups.json";
const INIT_PID: &str = "init.pid";

/// How a boot has ended.
enum End {
    Restart,
    Off,
    PowerCut,
}

pub fn required_tools() -> Vec<Result<()>> {
    // Loading the module would change how the host's own bridges are filtered, so that is left to the user.
    let bridge_filter = Path::new("/proc/sys/net/bridge").exists().then_some(());
    vec![
        process::require("mount", "mount", "to mount a container's layers"),
        process::require("nsenter", "util-linux", "to run commands in a container"),
        bridge_filter
            .context("containers need the module br_netfilter, which is not loaded\nhint: modprobe br_netfilter"),
    ]
}

/// Runs the node until it is off, through any number of reboots.
pub fn run(machine: &Machine, port: &Port, life: &Life) -> Result<()> {
    // The record can outlive this process and even this boot, when its id may be another's.
    let name = format!("kiln-{}-{}", std::process::id(), hex::encode(pki::random::<4>()?));
    let cgroups: Vec<PathBuf> = cgroup::parents()?.iter().map(|parent| parent.join(&name)).collect();
    loop {
        store::save(&machine.at(CGROUPS), &cgroups)?;
        let chosen = machine.disk().choose()?;
        // When the thread ends, the node is killed, and its mounts and loop devices go with its namespaces.
        let end = namespace::on_own_thread(|| boot(machine, &chosen, port, &cgroups, life));
        port.remove();
        // The record of them may have been deleted with the folder.
        cgroup::remove(&cgroups)?;
        clean_up(machine)?;
        // The node's PID 1, unless it has been waited for.
        rustix::process::wait(rustix::process::WaitOptions::empty()).ok();
        // A trial that dies is a kernel's panic, after which a machine restarts.
        let falls_back = chosen.is_on_trial && machine.disk().has_failed(chosen.side);
        match end {
            Ok(End::Restart) => {}
            Ok(End::Off) | Err(_) if falls_back => {}
            end => return end.map(drop),
        }
    }
}

fn boot(machine: &Machine, chosen: &Chosen, port: &Port, cgroups: &[PathBuf], life: &Life) -> Result<End> {
    cgroup::create(cgroups)?;
    let console = open_console(machine.open_console()?)?;
    namespace::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC)?;
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    rustix::system::sethostname(b"localhost")?;
    port.add_veth(&namespace::current_network()?)?;
    let start = mount(machine, chosen, cgroups)?;
    let mut agents = start.layers.iter().rev().map(|(_, layer)| layer.join(&AGENT_PATH[1..]));
    let agent = agents.find(|agent| agent.is_file()).context("the image has no kiln-node")?;
    let mut command = Command::new(agent);
    command.env_clear().arg(COMMAND).arg(serde_json::to_string(&start)?);
    command.stdin(console.try_clone()?).stdout(console.try_clone()?).stderr(console);

    // Last, because the next child is PID 1.
    namespace::unshare(UnshareFlags::NEWPID)?;
    // The node takes this thread's root with it, so the machine's folder is reached through a handle.
    let pid_file = File::create(machine.at(INIT_PID))?;
    let processes = file::open("/proc")?;
    let mut init = daemon::spawn_tied(&mut command)?;
    await_systemd(&mut init, &processes)?;
    io::Write::write_all(&mut &pid_file, init.id().to_string().as_bytes())?;
    Life::say_ready();
    if life.must_end(&[&init])? {
        return Ok(End::PowerCut);
    }
    // Linux reports `reboot()` in a namespace as a hang-up.
    let status = init.wait()?;
    Ok(if status.code() == Some(REBOOT_STATUS) || status.signal() == Some(libc::SIGHUP) {
        End::Restart
    } else {
        End::Off
    })
}

fn mount(machine: &Machine, chosen: &Chosen, cgroups: &[PathBuf]) -> Result<Start> {
    let (scratch, state) = (machine.at("mounts"), machine.at(STATE));
    file::create_dirs(&scratch)?;
    file::create_dirs(&state)?;
    rustix::mount::mount("tmpfs", &scratch, "tmpfs", MountFlags::empty(), c"mode=755")?;
    rustix::mount::mount_bind(&state, &state)?;
    // The host may keep the cluster's folder where no program or device works.
    rustix::mount::mount_remount(&state, MountFlags::BIND, "")?;
    let mut layers = Vec::new();
    let (all, disk) = (&chosen.release.layers, machine.disk());
    for (index, layer) in all.iter().enumerate() {
        // Equal blobs share a loop device, and overlayfs refuses one file system twice. The upper one hides the other.
        if layer.kind == LayerKind::Root && all[index + 1..].iter().any(|upper| upper.blob == layer.blob) {
            continue;
        }
        let (blob, target) = (disk.blob(chosen.side, layer.blob), scratch.join(index.to_string()));
        file::create_dirs(&target)?;
        let mounted = Command::new("mount").args(["-n", "-t", "erofs", "-o", "ro,loop"]).args([&blob, &target]).run();
        mounted.map_err(|error| {
            anyhow::anyhow!("{error:#}\nhint: container nodes need loop devices, and EROFS with zstd (Linux 6.10)")
        })?;
        layers.push((layer.kind, target));
    }
    let (root_hash, seed) = (chosen.release.root_hash, machine.seed_folder());
    let (disk, side) = (disk.0, chosen.side.name().to_owned());
    Ok(Start { format: FORMAT, root_hash, layers, state, seed, disk, side, scratch, cgroups: cgroups.to_vec() })
}

/// Until then the node still has the host's root, and no command may be run in it.
fn await_systemd(init: &mut Child, processes: &File) -> Result<()> {
    let name = format!("{}/comm", init.id());
    loop {
        if let Some(status) = init.try_wait()? {
            bail!("the container ended before systemd ran ({status})");
        }
        let comm = rustix::fs::openat(processes, &name, rustix::fs::OFlags::CLOEXEC, rustix::fs::Mode::empty())?;
        if io::read_to_string(File::from(comm))? == "systemd\n" {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// A terminal whose output goes to `log`.
fn open_console(mut log: File) -> Result<File> {
    let (mut master, mut slave) = (0, 0);
    #[expect(unsafe_code)]
    // SAFETY: `openpty` writes to the two integers alone, and on success they are descriptors that no one else owns.
    let (master, slave) = unsafe {
        if libc::openpty(&raw mut master, &raw mut slave, ptr::null_mut(), ptr::null(), ptr::null()) != 0 {
            return Err(io::Error::last_os_error()).context("cannot make a terminal");
        }
        (OwnedFd::from_raw_fd(master), OwnedFd::from_raw_fd(slave))
    };
    for end in [&master, &slave] {
        rustix::io::fcntl_setfd(end, FdFlags::CLOEXEC)?;
    }
    thread::spawn(move || io::copy(&mut File::from(master), &mut log));
    Ok(slave.into())
}

/// Takes back what the last boot made, also if its daemon was killed.
pub fn clean_up(machine: &Machine) -> Result<()> {
    fs::remove_file(machine.at(INIT_PID)).ok();
    cgroup::remove(&store::load::<Vec<PathBuf>>(&machine.at(CGROUPS))?.unwrap_or_default())?;
    fs::remove_file(machine.at(CGROUPS)).ok();
    Ok(())
}

/// `words`, as a command that runs in the node.
pub fn command(machine: &Machine, words: &[OsString]) -> Result<Command> {
    let pid = fs::read_to_string(machine.at(INIT_PID)).unwrap_or_default();
    ensure!(!pid.is_empty(), "{} is starting", machine.name());
    let mut command = Command::new("nsenter");
    command.args(["--target", &pid, "--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "--root", "--wd"]);
    // nsenter would stop for good with its child, which systemd stops at a reboot, and the node would wait for it.
    command.args(["--no-fork", "--", "/usr/bin/timeout", "--foreground", "0"]);
    command.args(["/usr/bin/env", "-i", "HOME=/root", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"]);
    command.args(std::env::var("TERM").map(|terminal| format!("TERM={terminal}"))).args(words);
    Ok(command)
}
