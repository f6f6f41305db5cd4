//! The disk that the machine was booted from. No other disk is ever written.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use kiln_plumbing::file;
use kiln_spec::{
    disk::Side,
    gpt::{Geometry, Partition, Table},
};
use rustix::io::Errno;

use super::{firmware::Origin, ioctl, modules::Loader};
use crate::hardware::{
    attribute,
    disks::{self, read_at},
};

/// Of the device that has the running slot under dm-verity.
pub const MAPPED_NAME: &str = "kiln-slot";

const POLL: Duration = Duration::from_millis(20);
/// How long a disk on the firmware's port may take to appear, before one on another port is believed.
const WAIT_FOR_PORT: Duration = Duration::from_secs(10);
/// Controllers with many disks take this long to spin them up.
const WAIT_FOR_DISK: Duration = Duration::from_mins(2);

pub struct Disk {
    pub path: PathBuf,
    pub geometry: Geometry,
    pub table: Table,
    /// Its folder under `/sys/devices`.
    device: PathBuf,
}

pub fn find(origin: &Origin, loader: &mut Loader) -> Result<Disk> {
    let start = Instant::now();
    loop {
        loader.load_drivers()?;
        let waited = start.elapsed();
        let devices: Vec<PathBuf> = fs::read_dir("/sys/block")?.flatten().map(|entry| entry.path()).collect();
        let mut copies: Vec<Disk> = devices.iter().filter_map(|device| Disk::open(device).ok()).collect();
        copies.retain(|disk| disk.table.partitions.iter().any(|partition| partition.guid == origin.esp));
        let on_port: Vec<_> = copies.iter().map(|disk| Some(origin.port.as_ref()?.holds(&disk.device))).collect();
        match choose(&on_port, waited) {
            Choice::Take(index) if copies[index].has_partition_devices() => return Ok(copies.swap_remove(index)),
            Choice::Ambiguous => bail!(
                "{} are copies of one disk, and the firmware does not say which it started\n\
                 hint: detach or wipe all but one",
                names(copies.iter().map(|disk| &disk.path))
            ),
            _ if waited > WAIT_FOR_DISK => bail!(
                "no disk has the partition {} that the firmware started (disks: {})\n\
                 hint: name the driver of the disk's controller in a layer's `initrd_modules`",
                origin.esp,
                names(&devices)
            ),
            _ => thread::sleep(POLL),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Choice {
    Take(usize),
    Wait,
    Ambiguous,
}

/// `on_port` has, for each disk with the right partition, whether it is on the port that the firmware named, if any.
fn choose(on_port: &[Option<bool>], waited: Duration) -> Choice {
    let fitting: Vec<usize> = (0..on_port.len()).filter(|&index| on_port[index] != Some(false)).collect();
    match (fitting.as_slice(), on_port.len()) {
        (&[index], _) => Choice::Take(index),
        (_, 0) => Choice::Wait,
        ([], _) if waited < WAIT_FOR_PORT => Choice::Wait,
        ([], 1) => Choice::Take(0),
        _ => Choice::Ambiguous,
    }
}

fn names<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> String {
    let mut names: Vec<_> = paths.into_iter().filter_map(|path| path.file_name()?.to_str()).collect();
    names.sort_unstable();
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}

impl Disk {
    /// The disk and the slot that the running system lies on.
    pub fn running() -> Result<(Self, Side)> {
        let mut devices = fs::read_dir("/sys/block")?.flatten().map(|entry| entry.path());
        let mapped = devices.find(|device| attribute(device.join("dm/name")) == MAPPED_NAME);
        let below = fs::read_dir(mapped.context("the system does not run from a slot")?.join("slaves"))?.next();
        let partition = below.context("the slot has no partition")??.path().canonicalize()?;
        let (disk, number) =
            (Self::open(partition.parent().unwrap_or(&partition))?, attribute(partition.join("partition")));
        let slot = disk.table.partitions.iter().find(|partition| partition.number.to_string() == number);
        let side =
            slot.and_then(|slot| Side::named(&slot.name)).context("the running slot has left its disk's table")?;
        Ok((disk, side))
    }

    pub fn open(sysfs: &Path) -> Result<Self> {
        let (geometry, path) = (disks::geometry(sysfs), disks::node(sysfs));
        let file = file::open(&path)?;
        let table = Table::decode(geometry, |offset, length| read_at(&file, offset, length))?;
        Ok(Self { path, geometry, table, device: sysfs.canonicalize()? })
    }

    pub fn partition_path(&self, partition: &Partition) -> PathBuf {
        let disk = self.path.to_string_lossy();
        let separator = if disk.ends_with(|c: char| c.is_ascii_digit()) { "p" } else { "" };
        format!("{disk}{separator}{}", partition.number).into()
    }

    /// They appear a moment after the disk. One that lies beyond the disk's end never does.
    fn has_partition_devices(&self) -> bool {
        let mut inside = self.table.partitions.iter().filter(|partition| partition.start < self.geometry.size);
        inside.all(|partition| self.partition_path(partition).exists())
    }

    /// Writes each copy of the table that differs, and says whether one did. One of them is whole at every moment.
    pub fn save_table(&self) -> Result<bool> {
        let save = || {
            let file = File::options().read(true).write(true).open(&self.path)?;
            let mut changed = false;
            for copy in self.table.encode(self.geometry)? {
                if read_at(&file, copy.offset, copy.bytes.len())? != copy.bytes {
                    file.write_all_at(&copy.bytes, copy.offset)?;
                    file.sync_all()?;
                    changed = true;
                }
            }
            anyhow::Ok(changed)
        };
        save().with_context(|| format!("cannot write the partition table of {}", self.path.display()))
    }

    pub fn reread_table(&self) -> Result<()> {
        let (file, start) = (file::open(&self.path)?, Instant::now());
        loop {
            match ioctl::reread_partitions(&file) {
                // The kernel's own first scan may not have let go yet.
                Err(Errno::BUSY) if start.elapsed() < WAIT_FOR_PORT => thread::sleep(POLL),
                done => {
                    return done.with_context(|| format!("cannot reread the partitions of {}", self.path.display()));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_on_another_port_never_wins_by_appearing_first() {
        let (early, late) = (Duration::ZERO, WAIT_FOR_PORT);
        for (on_port, waited, expected) in [
            (&[][..], late, Choice::Wait),
            (&[None], early, Choice::Take(0)),
            (&[Some(false)], early, Choice::Wait),
            (&[Some(false), Some(true)], early, Choice::Take(1)),
            (&[Some(false)], late, Choice::Take(0)),
            (&[Some(false), Some(false)], late, Choice::Ambiguous),
            (&[Some(true), Some(true)], early, Choice::Ambiguous),
            (&[None, None], early, Choice::Ambiguous),
        ] {
            assert_eq!(choose(on_port, waited), expected, "{on_port:?} after {waited:?}");
        }
    }
}
