//! Puts a release into the idle slot, from the blobs that the node has and those that it was sent.
//!
//! A slot's boot entry and its manifest go before it is written, and the manifest comes back when all else is whole.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::{file, wire::Exchange};
use kiln_spec::{
    digest::Digest,
    disk::Side,
    esp::{BOOTLOADER, manifest_path, uki_path},
    release::{Blob, Manifest},
    upgrade::{Inventory, Offer, Verdict, Versions},
};

use super::{
    control_plane,
    slots::{Extent, NEXT_BOOTLOADER, Slots, installed},
};
use crate::{
    agent::{
        host::images,
        node::Node,
        progress::say,
        state::{self, remove_if_there},
    },
    install::esp::Esp,
};

/// Each blob under its digest. They stay until a slot is written, so an interrupted transfer goes on.
const INCOMING: &str = "/var/lib/kiln/incoming";

pub fn inventory(node: &Node) -> Result<Inventory> {
    let slots = Slots::open(node.platform)?;
    let (running, idle) = installed(&slots)?;
    let (esp, mut held) = (slots.esp(false)?, Vec::new());
    for (side, slot) in [(slots.running, Some(&running)), (slots.idle(), idle.as_ref())] {
        held.extend(slot.map(|slot| blobs_of(&slots, &esp, side, &slot.manifest)).transpose()?.into_iter().flatten());
    }
    let received = fs::read_dir(INCOMING).into_iter().flatten().flatten();
    let received = received.filter_map(|file| file.file_name().to_str()?.parse().ok());
    Ok(Inventory {
        running,
        idle,
        slot_size: slots.size()?,
        blobs: held.iter().map(|extent| extent.blob.digest).chain(received).collect(),
        control_plane: node.is_control_plane().then(|| Versions::of(&node.control_plane())),
        is_moving: node.state.read(|state| state.control_plane_attempt.is_some()),
        images: node.state.read(|state| state.images.keys().cloned().collect()),
    })
}

fn blobs_of(slots: &Slots, esp: &Esp, side: Side, release: &Manifest) -> Result<Vec<Extent>> {
    let mut held = slots.layers(side, release)?;
    held.push(Extent::whole(esp.at(uki_path(side)), release.uki));
    held.extend(Some(Extent::whole(esp.at(BOOTLOADER), release.bootloader)).filter(|loader| loader.check().is_ok()));
    held.retain(|extent| extent.path.exists());
    Ok(held)
}

pub fn receive(blob: Blob, exchange: &mut Exchange) -> Result<()> {
    keep(blob, |file| exchange.receive(file))
}

fn keep(blob: Blob, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    file::write_with(incoming(blob), 0o600, |file| {
        fill(file)?;
        std::io::Seek::rewind(file)?;
        ensure!(Digest::of_reader(file)? == (blob.digest, blob.size), "the bytes are not those of {}", blob.digest);
        Ok(())
    })
}

fn incoming(blob: Blob) -> PathBuf {
    Path::new(INCOMING).join(blob.digest.hex())
}

pub fn write(node: &Node, offer: &Offer) -> Result<()> {
    let (release, slots) = (offer.open(&node.cluster().trusted_keys)?, Slots::open(node.platform)?);
    let (running, idle) = installed(&slots)?;
    ensure!(running.verdict == Verdict::Good, "{} is on trial, and needs its other slot to fall back on", node.name());
    // The initrd finds its slot by that hash.
    ensure!(release.root_hash != running.manifest.root_hash, "the running release has the same root hash");
    let layers = slots.layers(slots.running, &running.manifest)?;
    let in_running = |blob: Blob| layers.iter().find(|layer| layer.blob == blob && layer.path.exists()).cloned();
    let find = |blob: Blob| {
        let received = Some(Extent::whole(incoming(blob), blob)).filter(|received| received.path.exists());
        received.or_else(|| in_running(blob)).with_context(|| format!("the node lacks the blob {}", blob.digest))
    };

    let (side, esp) = (slots.idle(), slots.esp(true)?);
    let mut elsewhere = blobs_of(&slots, &esp, slots.running, &running.manifest)?;
    elsewhere.extend(idle.map(|idle| blobs_of(&slots, &esp, side, &idle.manifest)).transpose()?.into_iter().flatten());
    for blob in release.for_node().into_iter().filter(|blob| find(*blob).is_err()) {
        let extent = elsewhere.iter().find(|extent| extent.blob == blob);
        let extent = extent.with_context(|| format!("the node lacks the blob {}", blob.digest))?;
        if let Err(error) = keep(blob, |file| extent.copy_to(file)) {
            empty(&esp, side)?;
            return Err(error.context("the idle slot was damaged\nhint: run this again, which sends its blobs anew"));
        }
    }
    empty(&esp, side)?;
    drop(esp);

    say(format_args!("writing {} into {}", release.label(), side.name()));
    slots.write(&release, find)?;
    let esp = slots.esp(true)?;
    say("writing the boot files");
    esp.write_uki(side, &release, |to| find(release.uki)?.copy_to(to))?;
    if Extent::whole(esp.at(BOOTLOADER), release.bootloader).check().is_err() {
        file::write_with(esp.at(NEXT_BOOTLOADER), 0o600, |to| find(release.bootloader)?.copy_to(to))?;
    }
    file::write(esp.at(&manifest_path(side)), 0o600, &offer.config.0)?;
    esp.sync()?;
    drop(esp);
    say(format_args!("{} is whole", side.name()));

    remove_if_there(INCOMING)?;
    node.progress.note("deleting old container images", tidy(node, [&running.manifest, &release]));
    state::sync()
}

fn empty(esp: &Esp, side: Side) -> Result<()> {
    esp.remove_entry(side)?;
    // In a container the UKI may be a link to the repository's, which must not be written through.
    for path in [&manifest_path(side), uki_path(side), NEXT_BOOTLOADER] {
        remove_if_there(esp.at(path))?;
    }
    esp.sync()
}

/// Deletes what only a release that was replaced had a use for.
fn tidy(node: &Node, slots: [&Manifest; 2]) -> Result<()> {
    control_plane::tidy(node)?;
    let in_use = node.control_plane().images;
    images::keep_only(node, |name| {
        slots.iter().flat_map(|slot| &slot.contents.images).chain(&in_use).any(|needed| needed == name)
    })
}
