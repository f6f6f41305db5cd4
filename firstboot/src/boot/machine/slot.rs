//! Finds the release on the disk, and mounts its blobs under dm-verity.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kiln_plumbing::file;
use kiln_spec::{
    digest::Digest,
    disk::SLOT_TYPE,
    gpt::Partition,
    release::LayerKind,
    slot::{BLOCK, ROOT_HASH_ARGUMENT, Slot},
};
use rustix::mount::MountFlags;

use super::{
    disk::{Disk, MAPPED_NAME},
    mapper::{self, SECTOR},
};
use crate::hardware::disks::read_at;

const REINSTALL: &str = "hint: the disk is damaged; write the image to it again";

pub struct Release {
    pub partition: Partition,
    root_hash: Digest,
    /// Not yet verified.
    slot: Slot,
}

impl Release {
    pub fn find(disk: &Disk, root_hash: Digest) -> Result<Self> {
        let mut misses = Vec::new();
        for partition in disk.table.partitions.iter().filter(|partition| partition.kind == SLOT_TYPE) {
            match look_for(root_hash, &disk.partition_path(partition)) {
                Ok(slot) => return Ok(Self { partition: partition.clone(), root_hash, slot }),
                Err(error) => misses.push(format!("\n  {}: {error:#}", partition.name)),
            }
        }
        bail!("no slot of {} has the root hash {root_hash}{}\n{REINSTALL}", disk.path.display(), misses.concat())
    }

    /// Mounts each blob on a folder below `place`, and returns those, lowest first.
    pub fn mount(&self, disk: &Disk, place: &Path) -> Result<Vec<(LayerKind, PathBuf)>> {
        let (size, partition) = (self.slot.data_size(), disk.partition_path(&self.partition));
        let (blocks, tree, hash) = (size / BLOCK, self.slot.tree_offset() / BLOCK, self.root_hash.hex());
        let parameters = format!("1 {0} {0} {BLOCK} {BLOCK} {blocks} {tree} sha256 {hash} -", partition.display());
        let verified = mapper::create(MAPPED_NAME, size, "verity", &parameters)?;
        let agrees = read_table(&verified).is_ok_and(|slot| slot == self.slot);
        ensure!(agrees, "the table of {} does not match the root hash\n{REINSTALL}", self.partition.name);

        let mut mounted = Vec::new();
        for (index, (offset, layer)) in self.slot.blobs().enumerate() {
            let parameters = format!("{} {}", verified.display(), offset / SECTOR);
            let device = mapper::create(&format!("kiln-layer-{index}"), layer.blob.size, "linear", &parameters)?;
            let folder = place.join(index.to_string());
            if let Err(error) = crate::boot::mount(device, &folder, "erofs", MountFlags::RDONLY, "") {
                bail!("the layer {} cannot be read: {error:#}\n{REINSTALL}", layer.name);
            }
            mounted.push((layer.kind, folder));
        }
        Ok(mounted)
    }
}

fn look_for(root_hash: Digest, partition: &Path) -> Result<Slot> {
    let slot = read_table(partition)?;
    let top = read_at(&file::open(partition)?, slot.tree_offset(), BLOCK.try_into()?).context("it is cut short")?;
    let found = Digest::of(top);
    ensure!(found == root_hash, "it has {found}");
    Ok(slot)
}

fn read_table(device: &Path) -> Result<Slot> {
    let file = file::open(device)?;
    let size = Slot::table_size(&read_at(&file, 0, BLOCK.try_into()?)?)?;
    Slot::decode(&read_at(&file, 0, size)?)
}

pub fn root_hash(command_line: &str) -> Result<Digest> {
    let value = command_line.split_whitespace().find_map(|word| word.strip_prefix(ROOT_HASH_ARGUMENT));
    let missing =
        || format!("the kernel's command line lacks {ROOT_HASH_ARGUMENT}\nhint: let the boot loader pass none");
    value.with_context(missing)?.parse()
}
