//! The machine's disks, and what is on them.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use kiln_plumbing::file;
use kiln_spec::{
    disk::{ALIGNMENT, STATE_TYPE},
    gpt::{Geometry, Table},
    hardware::{Disk, Holding},
};

use super::{attribute, line};

/// Starts the first sector of the EFI system partition until the install is whole.
pub const UNFINISHED: &[u8] = b"KILN INSTALL UNFINISHED\n";

/// Partition tables, file systems, RAID and volume managers all leave their mark this close to one end of a disk.
pub const MARGIN: u64 = 4 << 20;

/// The one file system that Kiln makes.
pub const EXT4: &str = "ext4";

/// Each an offset, the bytes there, and what they stand for. They only make a listing easier to read.
const SIGNATURES: [(usize, &[u8], &str); 8] = [
    (0, b"XFSB", "xfs"),
    (0, b"LUKS", "an encrypted volume"),
    (0, b"bluestore", "a Ceph OSD"),
    (512, b"LABELONE", "an LVM volume"),
    (4096, &[0xfc, 0x4e, 0x2b, 0xa9], "part of a RAID"),
    (1080, &[0x53, 0xef], EXT4),
    (32_769, b"CD001", "an ISO image"),
    (510, &[0x55, 0xaa], "partitions, or FAT"),
];

/// The folders in `/sys/block` that stand for hardware with a medium in it.
pub fn devices() -> Vec<PathBuf> {
    let all = fs::read_dir("/sys/block").into_iter().flatten().flatten().map(|entry| entry.path());
    let is_real = |path: &PathBuf| path.join("device").exists() && attribute(path.join("hidden")) != "1";
    let mut devices: Vec<_> = all.filter(|path| is_real(path) && attribute(path.join("size")) != "0").collect();
    devices.sort();
    devices
}

/// Those that can be written.
pub fn list() -> Vec<Disk> {
    let is_writable = |path: &PathBuf| attribute(path.join("ro")) == "0" && attribute(path.join("device/type")) != "5";
    devices().into_iter().filter(is_writable).map(|path| describe(&path)).collect()
}

pub fn node(name: impl AsRef<Path>) -> PathBuf {
    Path::new("/dev").join(name.as_ref().file_name().unwrap_or_default())
}

pub fn geometry(sysfs: &Path) -> Geometry {
    let number = |name| attribute(sysfs.join(name)).parse::<u64>();
    // sysfs counts in 512 bytes, whatever the disk's sector.
    Geometry { size: number("size").unwrap_or(0) * 512, sector: number("queue/logical_block_size").unwrap_or(512) }
}

fn describe(sysfs: &Path) -> Disk {
    let first = |found: &[String]| found.iter().find(|text| !text.is_empty()).cloned().unwrap_or_default();
    let text = |name| attribute(sysfs.join(name));
    let page = |name| fs::read(sysfs.join("device").join(name)).unwrap_or_default();
    // SCSI cuts a SATA disk's model to 16 letters. The whole one is in its IDENTIFY data, in swapped pairs.
    let ata_model = page("vpd_pg89").get(114..154).map(|pairs| pairs.chunks(2).flat_map(|it| [it[1], it[0]]).collect());
    let geometry = geometry(sysfs);
    let holds = file::open(node(sysfs)).and_then(|device| holding(&device, geometry));
    Disk {
        name: sysfs.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        serial: first(&[text("serial"), text("device/serial"), line(page("vpd_pg80").get(4..).unwrap_or_default())]),
        wwn: first(
            &[text("wwid"), text("device/wwid")]
                .map(|id| if id.starts_with(['e', 'u']) || id.starts_with("naa.") { id } else { String::new() }),
        ),
        path: port(sysfs).unwrap_or_default(),
        model: first(&[line(&ata_model.unwrap_or_else(Vec::new)), text("device/model")]),
        size: geometry.size,
        sector: geometry.sector,
        holds: holds.unwrap_or_else(|_| Holding::Other("data that cannot be read".into())),
    }
}

/// As udev names it, for NVMe, SATA, virtio and plain SCSI.
fn port(sysfs: &Path) -> Option<String> {
    let device = sysfs.canonicalize().ok()?;
    let controller =
        nvme_controllers(&device).find(|it| it.starts_with("/sys/devices") && !it.starts_with("/sys/devices/virtual"));
    let route = controller.unwrap_or_else(|| device.clone());
    let names = || route.iter().filter_map(|name| name.to_str());
    let pci = names().rfind(|name| name.matches(':').count() == 2 && name.contains('.'))?;
    let ata = device
        .ancestors()
        .map(|it| attribute(it.join("ata_port").join(it.file_name().unwrap_or_default()).join("port_no")));
    let scsi = names().rfind(|name| name.matches(':').count() == 3).and_then(|name| name.split_once(':'));
    let unit = match (attribute(sysfs.join("nsid")), ata.max().unwrap_or_default(), scsi) {
        (namespace, ..) if !namespace.is_empty() => format!("-nvme-{namespace}"),
        (_, port, _) if !port.is_empty() => format!("-ata-{port}"),
        (.., Some((_, address))) => format!("-scsi-0:{address}"),
        _ => String::new(),
    };
    Some(format!("pci-{pci}{unit}"))
}

/// A disk is blank only if both its ends are all zeros.
pub fn holding(device: &File, geometry: Geometry) -> Result<Holding> {
    let margin = MARGIN.min(geometry.size);
    let head = read_at(device, 0, margin.try_into()?)?;
    let table = Table::decode(geometry, |offset, length| read_at(device, offset, length)).ok();
    let ours = table.filter(|table| table.partitions.iter().any(|partition| partition.kind == STATE_TYPE));
    let zeros = vec![0; head.len()];
    let (before_esp, esp) = head.split_at(head.len().min(ALIGNMENT.try_into()?));
    // The mark is written before the table.
    if esp.starts_with(UNFINISHED) && (ours.is_some() || zeros.starts_with(before_esp)) {
        return Ok(Holding::Unfinished);
    }
    if let Some(table) = ours {
        return Ok(Holding::Kiln(table.guid.to_string()));
    }
    if head == zeros && read_at(device, geometry.size - margin, zeros.len())? == zeros {
        return Ok(Holding::Nothing);
    }
    let known =
        SIGNATURES.iter().find(|(offset, magic, _)| head.get(*offset..).is_some_and(|it| it.starts_with(magic)));
    Ok(Holding::Other(known.map_or("data", |(.., name)| name).to_owned()))
}

pub fn read_at(file: &File, offset: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

/// An NVMe disk that could have several controllers lies below none of them, but beside links to each.
pub fn nvme_controllers(device: &Path) -> impl Iterator<Item = PathBuf> {
    let subsystem = device.parent().filter(|parent| parent.starts_with("/sys/devices/virtual/nvme-subsystem"));
    let entries = subsystem.and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.path().canonicalize().ok())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use kiln_spec::{digest::Digest, disk::lay_out};

    use super::*;

    const GEOMETRY: Geometry = Geometry { size: 8 << 30, sector: 4096 };

    fn holds(extents: &[(u64, &[u8])]) -> String {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(GEOMETRY.size).unwrap();
        for (offset, bytes) in extents {
            disk.write_all_at(bytes, *offset).unwrap();
        }
        holding(&disk, GEOMETRY).unwrap().to_string()
    }

    #[test]
    fn one_byte_near_either_end_is_data() {
        assert_eq!(holds(&[]), "nothing");
        for offset in [0, MARGIN - 1, GEOMETRY.size - MARGIN, GEOMETRY.size - 1] {
            assert_eq!(holds(&[(offset, &[1])]), "data");
        }
        assert_eq!(holds(&[(1080, &[0x53, 0xef])]), EXT4);
    }

    #[test]
    fn an_unfinished_install_is_known_until_someone_else_uses_the_disk() {
        let [backup, primary] = lay_out(GEOMETRY.size, 2 << 30, Digest::of(""), 0).unwrap().encode(GEOMETRY).unwrap();
        let (mark, backup, primary) = ((ALIGNMENT, UNFINISHED), (backup.offset, &*backup.bytes), (0, &*primary.bytes));
        for extents in [&[mark][..], &[mark, backup], &[mark, backup, primary]] {
            assert_eq!(holds(extents), "an unfinished install");
        }
        assert_eq!(holds(&[backup, primary]), "a Kiln node");
        assert_eq!(holds(&[mark, (0, b"XFSB")]), "xfs");
    }
}
