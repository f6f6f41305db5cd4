//! The EFI system partition: systemd-boot, and an entry with a UKI for each slot that is whole.

use anyhow::Result;

use crate::{disk::Side, fat, record::Record, release::Manifest};

/// What firmware starts on a disk that it has no entry for.
pub const BOOTLOADER: &str = "EFI/BOOT/BOOTX64.EFI";
pub const ENTRIES: &str = "loader/entries";

/// The files of a NoCloud volume, which the agent moves to `state`.
pub const SEED: &str = "kiln";

/// systemd-boot enrols the keys in this folder, and only on firmware in setup mode.
const KEYS: &str = "loader/keys/auto";

/// No `default`: it would start an entry whose tries are used up.
const LOADER_CONF: &str = "timeout 0\neditor no\nauto-entries no\nsecure-boot-enroll force\n";

/// A Type #1 entry of systemd-boot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub side: Side,
    /// systemd-boot starts the highest `version`, so that field counts installs and is not the release's own.
    pub order: u64,
    /// Of an entry on trial. systemd-boot counts them down, and at 0 prefers any other entry.
    pub tries_left: Option<u32>,
}

impl Entry {
    /// From the name and the text of a file in [`ENTRIES`].
    pub fn parse(name: &str, text: &str) -> Option<Self> {
        let stem = name.strip_suffix(".conf")?;
        let (id, counter) = stem.split_once('+').map_or((stem, None), |(id, counter)| (id, Some(counter)));
        Some(Self {
            side: Side::named(id)?,
            order: text.lines().find_map(|line| line.strip_prefix("version ")?.trim().parse().ok())?,
            tries_left: counter.and_then(|counter| counter.split('-').next()?.parse().ok()),
        })
    }

    pub fn path(&self) -> String {
        let counter = self.tries_left.map_or_default(|tries| format!("+{tries}"));
        format!("{ENTRIES}/{}{counter}.conf", self.side.name())
    }

    pub fn text(&self, release: &Manifest) -> String {
        let title = format!("{} {}", release.name, release.version).replace(char::is_control, " ");
        format!("title {title}\nsort-key kiln\nversion {}\nefi /{}\n", self.order, uki_path(self.side))
    }
}

pub fn uki_path(side: Side) -> &'static str {
    match side {
        Side::A => "EFI/kiln/a.efi",
        Side::B => "EFI/kiln/b.efi",
    }
}

/// The [`Manifest`] of the release in a slot. It is there only while that slot is whole.
pub fn manifest_path(side: Side) -> String {
    uki_path(side).replace(".efi", ".json")
}

/// Each a path on the volume, and its contents.
pub type Files = Vec<(String, Vec<u8>)>;

/// What starts `release` from slot A. `read` gives the bytes of one of its blobs.
pub fn files(release: &Manifest, mut read: impl FnMut(crate::release::Blob) -> Result<Vec<u8>>) -> Result<Files> {
    let entry = Entry { side: Side::A, order: 1, tries_left: None };
    let mut files = vec![
        (BOOTLOADER.to_owned(), read(release.bootloader)?),
        (uki_path(entry.side).to_owned(), read(release.uki)?),
        ("loader/loader.conf".to_owned(), LOADER_CONF.into()),
        (manifest_path(entry.side), serde_json::to_vec(release)?),
        (entry.path(), entry.text(release).into()),
    ];
    for name in crate::release::ENROLMENT {
        if let Some(blob) = release.extras.get(name) {
            files.push((format!("{KEYS}/{name}"), read(*blob)?));
        }
    }
    Ok(files)
}

/// The start of a partition of `size` bytes; the rest is free space.
pub fn volume(files: &Files, size: u64, sector: u64) -> Result<Record> {
    let files: Vec<_> = files.iter().map(|(path, bytes)| (path.as_str(), bytes.as_slice())).collect();
    fat::start_of_volume("KILN-ESP", size.try_into()?, sector.try_into()?, &files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_read_with_the_tries_that_systemd_boot_has_left_it() {
        let read = |name| Entry::parse(name, "title x\nversion 7\n").map(|entry| (entry.side, entry.tries_left));
        assert_eq!(read("kiln-a.conf"), Some((Side::A, None)));
        assert_eq!(read("kiln-b+1.conf"), Some((Side::B, Some(1))));
        assert_eq!(read("kiln-b+0-1.conf"), Some((Side::B, Some(0))));
        assert_eq!(read("debian.conf"), None);
    }
}
