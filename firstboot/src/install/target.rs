//! Writes a new node's disk, in an order that leaves it unbootable, and known as ours, until its last sector.

use std::{
    fs::File,
    io::Write,
    os::unix::fs::{FileExt, OpenOptionsExt},
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::pki;
use kiln_spec::{
    digest::Digest,
    disk::{self, ALIGNMENT},
    esp,
    gpt::{Geometry, Table},
    hardware::{Disk, Holding},
    record::{Record, field},
    release::{Layer, Manifest},
    slot::{BLOCK, Slot},
    storage::Size,
};
use rustix::fs::OFlags;
use uuid::Uuid;

use super::slot;
use crate::hardware::disks::{MARGIN, UNFINISHED, read_at};

pub struct Target {
    device: File,
    geometry: Geometry,
    table: Table,
    /// Lies on the disk until it is whole, so that a second try is known as the same machine's.
    pub ticket: Digest,
}

impl Target {
    /// Fails on a disk that is in use.
    pub fn open(path: &std::path::Path) -> Result<File> {
        let exclusive =
            File::options().read(true).write(true).custom_flags(OFlags::EXCL.bits().cast_signed()).open(path);
        exclusive.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Gives the disk its partitions. One that is too small is left as it is.
    pub fn claim(
        device: File,
        disk: &Disk,
        release: &Manifest,
        slot_size: Option<Size>,
        guid: Option<Uuid>,
    ) -> Result<Self> {
        let (used, geometry) = (Slot::new(&release.layers)?.size(), Geometry { size: disk.size, sector: disk.sector });
        let slot = slot_size.map_or_else(|| disk::default_slot(used, disk.size), |Size(bytes)| bytes);
        ensure!(slot >= used, "the release takes {}, which is more than `slot_size`", Size(used));
        let mut table = disk::lay_out(disk.size, slot, Digest(pki::random()?), 0)?;
        table.guid = guid.unwrap_or(table.guid);
        let ticket = match disk.holds {
            Holding::Unfinished => Digest(field(&read_at(&device, ALIGNMENT, 512)?, UNFINISHED.len())?),
            _ => Digest(pki::random()?),
        };
        let target = Self { device, geometry, table, ticket };
        target.put(ALIGNMENT, &Record::default().bytes(UNFINISHED).bytes(ticket.0).pad_to(BLOCK.try_into()?))?;
        // What was there before must not be recognised: a RAID member's mark, say, or another install's slot B.
        if disk.holds != Holding::Nothing {
            let [_, _, slot_b, state] = &target.table.partitions[..] else { unreachable!("the layout has four") };
            let old = [(0, ALIGNMENT), (disk.size - MARGIN, MARGIN), (slot_b.start, ALIGNMENT), (state.start, MARGIN)];
            old.into_iter().try_for_each(|(offset, length)| target.put(offset, &vec![0; length.try_into()?]))?;
        }
        target.table.encode(geometry)?.iter().try_for_each(|copy| target.put(copy.offset, &copy.bytes))?;
        Ok(target)
    }

    pub fn write_slot(
        &self,
        release: &Manifest,
        copy: &mut dyn FnMut(&Layer, &mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let slot = &self.table.partitions[1];
        slot::write(&self.device, slot.start..slot.end, release, copy)
    }

    /// The volume's first sector takes the place of the mark, and makes the disk bootable.
    pub fn finish(self, files: &esp::Files) -> Result<Table> {
        let volume = esp::volume(files, kiln_spec::disk::ESP_SIZE, self.geometry.sector)?;
        let (first, rest) = volume.split_at(self.geometry.sector.try_into()?);
        self.put(ALIGNMENT + self.geometry.sector, rest)?;
        self.put(ALIGNMENT, first)?;
        Ok(self.table)
    }

    fn put(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.device.write_all_at(bytes, offset).and_then(|()| self.device.sync_data()).context("cannot write the disk")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{hardware::disks::holding, install::slot::tests::release};

    #[test]
    fn a_disk_is_unfinished_until_the_end_and_keeps_its_ticket_through_a_second_try() {
        let (release, bytes, _) = release(3);
        for sector in [512, 4096] {
            let (file, geometry) = (tempfile::tempfile().unwrap(), Geometry { size: 10 << 30, sector });
            file.set_len(geometry.size).unwrap();
            let holds = || holding(&file, geometry).unwrap();
            let claim = |slot| {
                let (name, size) = (String::new, geometry.size);
                let disk = Disk {
                    name: name(),
                    serial: name(),
                    wwn: name(),
                    path: name(),
                    model: name(),
                    size,
                    sector,
                    holds: holds(),
                };
                Target::claim(file.try_clone().unwrap(), &disk, &release, slot, Some(Uuid::max()))
            };
            assert!(claim(Some(Size(4 << 30))).is_err() && holds() == Holding::Nothing);
            let (first, second) = (claim(None).unwrap(), claim(None).unwrap());
            assert_eq!(first.ticket, second.ticket);
            second.write_slot(&release, &mut |_, to| Ok(to.write_all(&bytes)?)).unwrap();
            assert_eq!(holds(), Holding::Unfinished);
            second.finish(&esp::files(&release, |_| Ok(vec![1])).unwrap()).unwrap();
            assert_eq!(holds(), Holding::Kiln(Uuid::max().to_string()));
            // Firmware reads a FAT volume only if its sectors are the disk's.
            let fat_sector = field(&read_at(&file, ALIGNMENT, 512).unwrap(), 11).map(u16::from_le_bytes);
            assert_eq!(u64::from(fat_sector.unwrap()), sector);
            assert_ne!(claim(None).unwrap().ticket, first.ticket);
        }
    }
}
