//! The start of a system container: a root like a machine's, from which the host cannot be changed by accident.
//!
//! `kiln` has made the mount, pid, network, UTS and IPC namespaces, and stdout is the console.

use std::{collections::BTreeSet, convert::Infallible, fs, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::file;
use kiln_spec::container::{DISK_PATH, FORMAT, MARKER_PATH, REBOOT_STATUS, SEED_PATH, SIDE_PATH, Start};
use rustix::{
    fs::{CWD, FileType, Mode},
    mount::MountFlags,
    thread::{CapabilitySet, UnshareFlags},
};

use super::{
    bind, make_read_only, mount,
    root::{self, Parts, Root},
};

/// The kubelet insists on these values, and they would hold for the whole host.
const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Name, major and minor. `kmsg` must exist, and is a second `null`.
const DEVICES: [(&str, u32, u32); 9] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("kmsg", 1, 3),
    ("tty", 5, 0),
    ("fuse", 10, 229),
    ("net/tun", 10, 200),
];

/// They look after hardware, the kernel or the clock, which are the host's.
const MASKED_UNITS: [&str; 18] = [
    "console-getty.service",
    "dev-hugepages.mount",
    "proc-sys-fs-binfmt_misc.automount",
    "sys-fs-fuse-connections.mount",
    "sys-kernel-config.mount",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
    "systemd-binfmt.service",
    "systemd-journald-audit.socket",
    "systemd-modules-load.service",
    "systemd-pstore.service",
    "systemd-remount-fs.service",
    "systemd-time-wait-sync.service",
    "systemd-timesyncd.service",
    "systemd-udev-trigger.service",
    "systemd-udevd-control.socket",
    "systemd-udevd-kernel.socket",
    "systemd-udevd.service",
];

const DROPPED_CAPABILITIES: [CapabilitySet; 8] = [
    CapabilitySet::AUDIT_CONTROL,
    CapabilitySet::AUDIT_READ,
    CapabilitySet::MAC_ADMIN,
    CapabilitySet::SYSLOG,
    CapabilitySet::SYS_BOOT,
    CapabilitySet::SYS_MODULE,
    CapabilitySet::SYS_RAWIO,
    CapabilitySet::SYS_TIME,
];

/// Without these, systemd 257 refuses cgroup v1.
const CGROUP_V1_ARGUMENTS: [&str; 3] = [
    "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1",
    "systemd.unified_cgroup_hierarchy=0",
    "systemd.legacy_systemd_cgroup_controller=1",
];

const KERNEL_FS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

pub fn start(json: &str) -> Result<Infallible> {
    ensure!(std::process::id() == 1, "only `kiln up` starts a container");
    let start: Start = serde_json::from_str(json).context("`kiln` and this image do not fit each other")?;
    ensure!(start.format <= FORMAT, "this image is older than `kiln`\nhint: build it again");
    for cgroup in &start.cgroups {
        fs::write(cgroup.join("cgroup.procs"), "0").with_context(|| format!("cannot join {}", cgroup.display()))?;
    }
    #[expect(unsafe_code)]
    // SAFETY: only unsharing the table of open files can break what Rust assumes.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }.context("cannot make a cgroup namespace")?;

    let Start { root_hash, layers, state, scratch, seed, .. } = &start;
    let root = root::assemble(&Parts { root_hash: *root_hash, layers, state, scratch })?;
    file::write(root.at(MARKER_PATH), 0o644, "")?;
    bind(seed, &root.at(SEED_PATH))?;
    make_read_only(&root.at(SEED_PATH))?;
    bind(&start.disk, &root.at(DISK_PATH))?;
    file::write(root.at(SIDE_PATH), 0o644, &start.side)?;
    mount_dev(&root.at("dev"))?;
    mount_proc(&root)?;
    mount("sysfs", &root.at("sys"), "sysfs", KERNEL_FS | MountFlags::RDONLY, "")?;
    let arguments = mount_cgroups(&root)?;
    adapt_units(&root.at("etc/systemd/system"))?;
    for capability in DROPPED_CAPABILITIES {
        rustix::thread::remove_capability_from_bounding_set(capability).context("cannot drop a capability")?;
    }
    root.start_in_container(arguments)
}

fn mount_dev(dev: &Path) -> Result<()> {
    mount("tmpfs", dev, "tmpfs", MountFlags::NOSUID, "mode=755,size=4m")?;
    file::create_dirs(dev.join("net"))?;
    for (name, major, minor) in DEVICES {
        let (path, mode) = (dev.join(name), Mode::from_raw_mode(0o666));
        rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, mode, rustix::fs::makedev(major, minor))
            .and_then(|()| rustix::fs::chmod(&path, mode))
            .with_context(|| format!("cannot make /dev/{name}"))?;
    }
    let options = "newinstance,ptmxmode=666,mode=620,gid=5";
    mount("devpts", &dev.join("pts"), "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?;
    symlink("pts/ptmx", dev.join("ptmx"))?;
    file::link_streams(dev)?;
    file::write(dev.join("console"), 0o600, "")?;
    bind(&fs::read_link("/proc/self/fd/1")?, &dev.join("console"))
}

fn mount_proc(root: &Root) -> Result<()> {
    mount("proc", &root.at("proc"), "proc", KERNEL_FS, "")?;
    let (all, network) = (root.at("proc/sys"), root.at("proc/sys/net"));
    bind(&all, &all)?;
    bind(&network, &network)?;
    make_read_only(&all)?;
    for (name, value) in KUBELET_SYSCTLS {
        cover(root, &format!("sys/{name}"), &format!("{value}\n"))?;
    }
    cover(root, "sys/kernel/random/boot_id", &format!("{}\n", root::random_id()?))?;
    cover(root, "swaps", "Filename\tType\tSize\tUsed\tPriority\n")?;
    cover(root, "sysrq-trigger", "")
}

/// Puts a plain file over `/proc/NAME`, if the kernel has that.
fn cover(root: &Root, name: &str, text: &str) -> Result<()> {
    let (plain, covered) = (root.at("run/kiln/proc").join(name), root.at("proc").join(name));
    if covered.exists() {
        file::write(&plain, 0o644, text)?;
        bind(&plain, &covered)?;
    }
    Ok(())
}

/// Mounts the hierarchies that the host has, and returns what systemd must be told about them.
fn mount_cgroups(root: &Root) -> Result<&'static [&'static str]> {
    let top = root.at("sys/fs/cgroup");
    if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        mount("cgroup2", &top, "cgroup2", KERNEL_FS, "")?;
        return Ok(&[]);
    }
    let memberships = file::read_text("/proc/self/cgroup")?;
    let hierarchies: Vec<&str> =
        memberships.lines().filter_map(|line| line.split(':').nth(1)).filter(|names| !names.is_empty()).collect();
    mount("tmpfs", &top, "tmpfs", KERNEL_FS, "mode=755")?;
    for hierarchy in &hierarchies {
        let name = hierarchy.trim_start_matches("name=");
        let options = if name == *hierarchy { name.to_owned() } else { format!("none,{hierarchy}") };
        mount("cgroup", &top.join(name), "cgroup", KERNEL_FS, &options)?;
        for controller in name.split(',').filter(|controller| *controller != name) {
            symlink(name, top.join(controller))?;
        }
    }
    cover(root, "cgroups", &controllers_for_systemd(&file::read_text("/proc/cgroups")?, &hierarchies))?;
    Ok(&CGROUP_V1_ARGUMENTS)
}

/// systemd mounts every controller in `/proc/cgroups`, and stops if it cannot put `cpuacct` with `cpu`.
fn controllers_for_systemd(table: &str, hierarchies: &[&str]) -> String {
    let usable: BTreeSet<&str> =
        hierarchies.iter().filter(|names| **names != "cpuacct").flat_map(|names| names.split(',')).collect();
    let shown =
        |line: &&str| line.starts_with('#') || line.split('\t').next().is_some_and(|name| usable.contains(name));
    table.split_inclusive('\n').filter(shown).collect()
}

fn adapt_units(units: &Path) -> Result<()> {
    let reboot = format!("[Unit]\nSuccessAction=exit-force\nSuccessActionExitStatus={REBOOT_STATUS}\n");
    file::write(units.join("systemd-reboot.service.d/container.conf"), 0o644, reboot)?;
    for unit in MASKED_UNITS {
        fs::remove_file(units.join(unit)).ok();
        symlink("/dev/null", units.join(unit)).with_context(|| format!("cannot mask {unit}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn systemd_sees_only_the_controllers_that_it_can_use() {
        let table = "#subsys_name\thierarchy\ncpu\t1\ncpuacct\t2\nhugetlb\t0\n";
        assert_eq!(controllers_for_systemd(table, &["cpu", "cpuacct"]), "#subsys_name\thierarchy\ncpu\t1\n");
        let together = controllers_for_systemd(table, &["cpu,cpuacct", "name=systemd"]);
        assert_eq!(together, "#subsys_name\thierarchy\ncpu\t1\ncpuacct\t2\n");
    }
}
