//! The container images that the release preloads.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};
use kiln_plumbing::file;
use kiln_spec::{
    digest::Digest,
    image::named,
    release::{IMAGE_ARCHIVE, IMAGES_PATH},
};

use super::containerd::{self, ctr};
use crate::agent::{node::Node, state, threads::at_once};

/// The kubelet's garbage collection leaves an image with this label alone.
const PINNED: &str = "io.cri-containerd.pinned";

const CONTROL_PLANE_IMAGES: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// More imports at once would only fight over the disk.
const IMPORTS_AT_ONCE: usize = 8;

struct Preloaded {
    name: String,
    archive: PathBuf,
    digest: Digest,
}

/// Starts containerd with what etcd runs from, so that etcd can start while the other images are imported.
pub fn start_containerd(node: &Node) -> Result<()> {
    containerd::start(node)?;
    let for_etcd = ["pause", "etcd"].map(|short| named(&node.release.images, short));
    import_missing(node, |name| for_etcd.contains(&Some(name)))
}

pub fn preload(node: &Node) -> Result<()> {
    import_missing(node, |_| true)
}

fn import_missing(node: &Node, is_due: impl Fn(&str) -> bool) -> Result<()> {
    discard_half_imported(node)?;
    let pinned = ctr(&["images", "list", "--quiet", &format!("labels.\"{PINNED}\"==pinned")])?;
    let has_name = |name: &str| pinned.lines().any(|known| known == name);
    let is_whole = |name: &str| has_name(name) && has_name(&node.cluster().moved(name));
    let missing = missing(preloaded(node, is_due)?, is_whole, &node.state.read(|state| state.images.clone()));
    import_all(node, missing)
}

/// Imports and pins the image of a release that does not run yet.
pub fn load(node: &Node, name: &str, archive: PathBuf) -> Result<()> {
    import_all(node, vec![describe(name, archive)?])
}

/// Deletes the images that a release has brought, unless they are needed or a container has them.
pub fn keep_only(node: &Node, is_needed: impl Fn(&str) -> bool) -> Result<()> {
    let containers = ctr(&["containers", "list"])?;
    let mut unwanted: Vec<String> = node.state.read(|state| state.images.keys().cloned().collect());
    unwanted.retain(|name| {
        let moved = node.cluster().moved(name);
        !is_needed(name) && !containers.split_whitespace().any(|used| used == name || used == moved)
    });
    if !unwanted.is_empty() {
        delete(node, &unwanted)?;
    }
    node.state.update(|state| state.images.retain(|name, _| !unwanted.contains(name)))
}

fn import_all(node: &Node, missing: Vec<Preloaded>) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    node.state.update(|state| state.importing = missing.iter().map(|image| image.name.clone()).collect())?;
    for images in missing.chunks(IMPORTS_AT_ONCE) {
        at_once(images, |image| import(node, image)).into_iter().collect::<Result<()>>()?;
    }
    state::sync()?;
    node.state.update(|state| {
        state.importing.clear();
        state.images.extend(missing.into_iter().map(|image| (image.name, image.digest)));
    })
}

fn preloaded(node: &Node, is_due: impl Fn(&str) -> bool) -> Result<Vec<Preloaded>> {
    let for_control_planes = CONTROL_PLANE_IMAGES.map(|short| named(&node.release.images, short));
    let is_needed = |name: &str| node.is_control_plane() || !for_control_planes.contains(&Some(name));
    let needed = node.release.images.iter().enumerate().filter(|(_, name)| is_needed(name) && is_due(name));
    needed.map(|(index, name)| describe(name, format!("{IMAGES_PATH}/{index}/{IMAGE_ARCHIVE}").into())).collect()
}

fn describe(name: &str, archive: PathBuf) -> Result<Preloaded> {
    let mut tar = tar::Archive::new(file::open(&archive)?);
    let is_index = |entry: &tar::Entry<_>| entry.path().is_ok_and(|path| path.ends_with("index.json"));
    let index = tar.entries_with_seek()?.flatten().find(is_index);
    let (digest, _) = Digest::of_reader(index.with_context(|| format!("the archive of {name} is damaged"))?)?;
    Ok(Preloaded { name: name.to_owned(), archive, digest })
}

fn missing(
    mut images: Vec<Preloaded>,
    is_pinned: impl Fn(&str) -> bool,
    imported: &BTreeMap<String, Digest>,
) -> Vec<Preloaded> {
    images.retain(|image| !is_pinned(&image.name) || imported.get(&image.name) != Some(&image.digest));
    images
}

fn import(node: &Node, image: &Preloaded) -> Result<()> {
    // `--local` makes containerd 2 work as 1.7 does, with the leases that `discard_half_imported` looks for.
    ctr(&["images", "import", "--local", &image.archive.to_string_lossy()])?;
    ctr(&["images", "label", &image.name, &format!("{PINNED}=pinned")])?;
    let moved = node.cluster().moved(&image.name);
    if moved != image.name {
        ctr(&["images", "tag", "--local", "--force", &image.name, &moved])?;
    }
    Ok(())
}

/// containerd does not sync what it unpacks, so after a power cut it would trust files that are empty.
fn discard_half_imported(node: &Node) -> Result<()> {
    let importing = node.state.read(|state| state.importing.clone());
    if !importing.is_empty() {
        for lease in ctr(&["leases", "list", "--quiet", "labels.\"containerd.io/gc.expire\""])?.lines() {
            ctr(&["leases", "delete", lease])?;
        }
        delete(node, &importing)?;
        // Only a deletion that succeeds waits for the garbage collector.
        let lease = ctr(&["leases", "create"])?;
        ctr(&["leases", "delete", "--sync", lease.trim()])?;
        node.state.update(|state| state.importing.clear())?;
    }
    Ok(())
}

fn delete(node: &Node, images: &[String]) -> Result<()> {
    let moved: Vec<String> = images.iter().map(|name| node.cluster().moved(name)).collect();
    let names = images.iter().chain(&moved).map(String::as_str);
    ctr(&["images", "delete"].into_iter().chain(names).collect::<Vec<_>>())?;
    // Each import also left a name that is the image's id.
    let listed = ctr(&["images", "list"])?;
    let unnamed = unnamed(&listed);
    if !unnamed.is_empty() {
        ctr(&[&["images", "delete"], &unnamed[..]].concat())?;
    }
    Ok(())
}

/// The entries of `ctr images list` whose image is known by its id alone.
fn unnamed(listed: &str) -> Vec<&str> {
    let rows = listed.lines().skip(1).filter_map(|row| {
        let mut columns = row.split_whitespace();
        Some((columns.next()?, columns.nth(1)?))
    });
    let (ids, named): (Vec<_>, Vec<_>) = rows.partition(|(name, _)| name.starts_with("sha256:"));
    ids.into_iter().filter(|(_, digest)| !named.iter().any(|(_, other)| other == digest)).map(|(id, _)| id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_that_was_removed_unpinned_or_rebuilt_is_imported_again() {
        let image = |name: &str| Preloaded { name: name.into(), archive: PathBuf::new(), digest: Digest::of("new") };
        let imported = [("kept", "new"), ("removed", "new"), ("rebuilt", "old")];
        let imported = imported.map(|(name, bytes)| (name.to_owned(), Digest::of(bytes))).into();
        let missing = missing(["kept", "removed", "rebuilt"].map(image).into(), |name| name != "removed", &imported);
        assert_eq!(missing.iter().map(|image| &image.name).collect::<Vec<_>>(), ["removed", "rebuilt"]);
    }

    #[test]
    fn an_id_whose_image_still_has_a_name_is_kept() {
        assert_eq!(unnamed("REF TYPE DIGEST\na:1 t d1\nsha256:a t d1\nsha256:b t d2\n"), ["sha256:b"]);
    }
}
