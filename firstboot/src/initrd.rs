//! PID 1 of the initrd: from the disk that the firmware started, to systemd.

use std::{convert::Infallible, env, path::Path, thread, time::Duration};

use anyhow::{Context, Result};
use kiln_plumbing::file;
use kiln_spec::initrd::INIT_PATH;
use rustix::{mount::MountFlags, system::RebootCommand};

use crate::{
    boot::{
        machine::{
            console, disk,
            firmware::{self, Origin},
            modules::Loader,
            slot::{Release, root_hash},
            state,
            tools::Tools,
        },
        mount,
        root::{self, Parts},
    },
    install::installer,
};

/// Long enough to read a failure. The restart lets a slot on trial fall back, and a slow disk be found.
const PAUSE_BEFORE_RESTART: Duration = Duration::from_secs(30);

/// Whether the kernel started this process. Its arguments are then stray words of the kernel's command line.
pub fn is_init() -> bool {
    rustix::process::getpid().is_init() && env::args_os().next().is_some_and(|name| name == INIT_PATH)
}

pub fn start() -> Result<Infallible> {
    let Err(error) = boot();
    crate::hardware::firmware::Watch::start().warnings().iter().for_each(console::say);
    console::say(format_args!("cannot boot: {error:#}"));
    console::say(format_args!("restarting in {} s", PAUSE_BEFORE_RESTART.as_secs()));
    rustix::fs::sync();
    thread::sleep(PAUSE_BEFORE_RESTART);
    rustix::system::reboot(RebootCommand::Restart).context("cannot restart")?;
    Err(error)
}

fn boot() -> Result<Infallible> {
    for (kind, place) in [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")] {
        mount(kind, Path::new(place), kind, MountFlags::NOSUID, "")?;
    }
    if let Some(order) = installer::order()? {
        return installer::run(order);
    }
    let root_hash = root_hash(&file::read_text("/proc/cmdline")?)?;
    let mut loader = Loader::start()?;
    let origin = Origin::read()?;
    if firmware::is_counted() {
        crate::boot::trial::start_early()?;
    }
    let mut disk = disk::find(&origin, &mut loader)?;
    let release = Release::find(&disk, root_hash)?;
    console::say(format_args!("booting {} on {}", release.partition.name, disk.path.display()));

    // The kernel takes a new partition table only while no partition is in use.
    state::claim(&mut disk)?;
    let layers = release.mount(&disk, Path::new("/layers"))?;
    let state = Path::new("/state");
    state::mount(&mut disk, &Tools::mount(&layers, Path::new("/tools"))?, state)?;

    let root = root::assemble(&Parts { root_hash, layers: &layers, state, scratch: Path::new("/scratch") })?;
    console::say("starting systemd");
    root.start_from_initramfs()
}
