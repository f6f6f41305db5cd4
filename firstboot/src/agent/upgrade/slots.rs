//! The node's two slots and their boot files. A machine's slots are partitions, and a container's are folders of blobs.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::{file, process::Run, retry::retry};
use kiln_spec::{
    container::{DISK_PATH, ESP_FOLDER, SIDE_PATH},
    digest::Digest,
    disk::Side,
    esp,
    gpt::Partition,
    release::{Blob, Manifest},
    slot::Slot,
    upgrade::{Installed, Verdict},
};
use rustix::{
    fs::{CWD, FileType, Mode},
    mount::UnmountFlags,
};

use crate::{
    agent::state::remove_if_there,
    boot::{machine::disk::Disk, trial::Note},
    install::{esp::Esp, slot},
    platform::Platform,
};

/// A release's own boot loader, where that is another. It takes the old one's place once the release is good.
pub const NEXT_BOOTLOADER: &str = "EFI/kiln/next-bootloader.efi";

const MOUNT_POINT: &str = "/run/kiln/layer";

pub struct Slots {
    pub running: Side,
    /// A machine's.
    disk: Option<Disk>,
}

/// Where a blob is said to lie.
#[derive(Clone)]
pub struct Extent {
    pub path: PathBuf,
    pub offset: u64,
    pub blob: Blob,
}

impl Slots {
    pub fn open(platform: Platform) -> Result<Self> {
        if platform == Platform::Container {
            let running = Side::named(&file::read_text(SIDE_PATH)?).context(SIDE_PATH)?;
            return Ok(Self { running, disk: None });
        }
        Disk::running().map(|(disk, running)| Self { running, disk: Some(disk) })
    }

    pub fn idle(&self) -> Side {
        self.running.other()
    }

    /// One at a time, and not for long.
    pub fn esp(&self, writable: bool) -> Result<Esp> {
        match &self.disk {
            Some(disk) => Esp::mount(disk, writable),
            None => Ok(Esp::in_folder(Path::new(DISK_PATH).join(ESP_FOLDER))),
        }
    }

    /// Of the idle slot.
    pub fn size(&self) -> Result<Option<u64>> {
        self.disk.as_ref().map(|disk| partition(disk, self.idle()).map(|slot| slot.end - slot.start)).transpose()
    }

    /// The layers of `release`, which `side` holds.
    pub fn layers(&self, side: Side, release: &Manifest) -> Result<Vec<Extent>> {
        let place = |(offset, blob): (u64, Blob)| {
            Ok(match &self.disk {
                Some(disk) => Extent { path: disk.partition_path(partition(disk, side)?), offset, blob },
                None => Extent::whole(folder(side).join(blob.digest.hex()), blob),
            })
        };
        Slot::new(&release.layers)?.blobs().map(|(offset, layer)| place((offset, layer.blob))).collect()
    }

    /// Fills the idle slot with the layers of `release`, and checks them.
    pub fn write(&self, release: &Manifest, find: impl Fn(Blob) -> Result<Extent>) -> Result<()> {
        if let Some(disk) = &self.disk {
            let partition = partition(disk, self.idle())?;
            let device = File::options().write(true).open(disk.partition_path(partition))?;
            let place = 0..partition.end - partition.start;
            return slot::write(&device, place, release, &mut |layer, to| find(layer.blob)?.copy_to(to));
        }
        let folder = folder(self.idle());
        remove_if_there(&folder)?;
        file::create_dirs(&folder)?;
        for layer in &release.layers {
            let (from, to) = (find(layer.blob)?, folder.join(layer.blob.digest.hex()));
            from.check()?;
            // A link keeps one copy in the host's memory for all its nodes.
            if !to.exists() && fs::hard_link(&from.path, &to).is_err() {
                file::write_with(to, 0o644, |to| from.copy_to(to))?;
            }
        }
        Ok(())
    }

    /// Does `work` with the files of one layer.
    pub fn with_layer<T>(&self, layer: &Extent, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        layer.check()?;
        file::create_dirs(MOUNT_POINT)?;
        let mount = |options: &str| {
            Command::new("mount").args(["-t", "erofs", "-o", options]).arg(&layer.path).arg(MOUNT_POINT).run()
        };
        if self.disk.is_some() {
            mount(&format!("ro,loop,offset={},sizelimit={}", layer.offset, layer.blob.size))?;
        } else {
            // The host may have a loop device on this file, which only the same options can share.
            retry(Duration::from_secs(10), || with_loop_devices(|| mount("ro,loop")))?;
        }
        let outcome = work(Path::new(MOUNT_POINT));
        rustix::mount::unmount(MOUNT_POINT, UnmountFlags::DETACH)?;
        outcome
    }
}

/// The release in `side`, if that slot is whole.
pub fn manifest(esp: &Esp, side: Side) -> Option<Manifest> {
    serde_json::from_slice(&fs::read(esp.at(&esp::manifest_path(side))).ok()?).ok()
}

fn partition(disk: &Disk, side: Side) -> Result<&Partition> {
    let found = disk.table.partitions.iter().find(|partition| partition.name == side.name());
    found.with_context(|| format!("the disk has no partition {}", side.name()))
}

fn folder(side: Side) -> PathBuf {
    Path::new(DISK_PATH).join(side.name())
}

/// A container has none, and keeps none. The next free one is at most the first beyond those that exist.
fn with_loop_devices<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let names = fs::read_dir("/sys/block")?.flatten().map(|device| device.file_name());
    let highest = names.filter_map(|name| name.to_str()?.strip_prefix("loop")?.parse::<u32>().ok()).max();
    let loops = (0..=highest.map_or(0, |highest| highest + 1))
        .map(|number| (format!("/dev/loop{number}"), FileType::BlockDevice, rustix::fs::makedev(7, number)));
    let control = ("/dev/loop-control".to_owned(), FileType::CharacterDevice, rustix::fs::makedev(10, 237));
    let mut made: Vec<_> = loops.chain([control]).collect();
    made.retain(|(path, kind, number)| rustix::fs::mknodat(CWD, path, *kind, Mode::RUSR | Mode::WUSR, *number).is_ok());
    let outcome = work();
    made.iter().try_for_each(|(path, ..)| remove_if_there(path))?;
    outcome
}

impl Extent {
    pub fn whole(path: PathBuf, blob: Blob) -> Self {
        Self { path, offset: 0, blob }
    }

    fn open(&self) -> Result<impl Read> {
        let mut file = file::open(&self.path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        Ok(file.take(self.blob.size))
    }

    /// The caller checks the bytes.
    pub fn copy_to(&self, mut to: &mut dyn Write) -> Result<()> {
        Ok(io::copy(&mut BufReader::with_capacity(1 << 17, self.open()?), &mut to).map(drop)?)
    }

    pub fn check(&self) -> Result<()> {
        let Blob { digest, size } = self.blob;
        let found = Digest::of_reader(self.open()?)?;
        ensure!(found == (digest, size), "the blob {digest} in {} is damaged", self.path.display());
        Ok(())
    }
}

/// What the running slot holds, and the idle one.
pub fn installed(slots: &Slots) -> Result<(Installed, Option<Installed>)> {
    let esp = slots.esp(false)?;
    let entries = esp.entries()?;
    let read = |side| {
        let manifest = manifest(&esp, side)?;
        let verdict = match entries.iter().find(|(entry, _)| entry.side == side).map(|(entry, _)| entry.tries_left) {
            Some(None) => Verdict::Good,
            _ if side == slots.running => Verdict::OnTrial,
            Some(Some(0)) => Verdict::Failed(why_it_failed(manifest.root_hash)),
            _ => Verdict::Untried,
        };
        Some(Installed { manifest, verdict })
    };
    let running = read(slots.running).context("the EFI system partition does not say which release runs")?;
    Ok((running, read(slots.idle())))
}

pub fn why_it_failed(release: Digest) -> String {
    match Note::read(std::path::Path::new("/")).filter(|note| note.release == release) {
        Some(Note { problem: Some(problem), seconds, .. }) => {
            format!("it was not Ready when it restarted (the limit was {seconds} s), at {problem}")
        }
        _ => "it did not boot as far as its agent: it crashed, hung or lost power".to_owned(),
    }
}
