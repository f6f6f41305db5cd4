//! What differs between two releases.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use anyhow::Result;
use indicatif::HumanBytes;
use kiln_spec::{
    release::{Layer, Manifest},
    slot::ROOT_HASH_ARGUMENT,
};
use serde::Serialize;

use super::{Release, files};
use crate::lock::Lock;

#[derive(Serialize)]
pub struct Diff {
    layers: Vec<Change>,
    packages: Vec<Change>,
    images: Vec<Change>,
    kernel_args: Vec<Change>,
    files: Vec<Change>,
    /// What a node that runs the first release is sent for the second.
    layer_bytes: u64,
    boot_bytes: u64,
}

/// What is added has no `from`, and what is removed no `to`.
#[derive(Serialize)]
struct Change {
    name: String,
    from: Option<String>,
    to: Option<String>,
}

fn changes<T: PartialEq>([a, b]: [BTreeMap<String, T>; 2], show: impl Fn(&T) -> String) -> Vec<Change> {
    let names: BTreeSet<&String> = a.keys().chain(b.keys()).filter(|name| a.get(*name) != b.get(*name)).collect();
    let change =
        |name: &String| Change { name: name.clone(), from: a.get(name).map(&show), to: b.get(name).map(&show) };
    names.into_iter().map(change).collect()
}

fn layers(manifests: [&Manifest; 2]) -> Vec<Change> {
    let show = |layer: &&Layer| {
        format!("{} ({}, {})", layer.version, &layer.blob.digest.hex()[..12], HumanBytes(layer.blob.size))
    };
    changes(manifests.map(|it| it.layers.iter().map(|layer| (layer.name.clone(), layer)).collect()), show)
}

/// The names of the blobs that differ.
pub(super) fn parts(a: &Manifest, b: &Manifest) -> Vec<String> {
    let others = [("the boot files", (a.uki, a.bootloader) != (b.uki, b.bootloader)), ("the lock", a.lock != b.lock)];
    let others = others.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name.to_owned());
    let parts: Vec<String> = layers([a, b]).into_iter().map(|change| change.name).chain(others).collect();
    if parts.is_empty() { vec!["its description".to_owned()] } else { parts }
}

fn packages(release: &Release) -> Result<BTreeMap<String, String>> {
    let lock: Lock = toml::from_slice(&release.content(release.manifest.lock).read()?)?;
    let mut versions: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
    for pin in lock.packages.iter().chain(lock.downloads.values()) {
        versions.entry(pin.name.clone()).or_default().insert(&pin.version);
    }
    Ok(versions.into_iter().map(|(name, versions)| (name, Vec::from_iter(versions).join(", "))).collect())
}

impl Diff {
    pub fn between(a: &Release, b: &Release) -> Result<Self> {
        let manifests = [&a.manifest, &b.manifest];
        let words = |list: fn(&Manifest) -> &[String]| {
            let kept = |it| list(it).iter().filter(|word| !word.starts_with(ROOT_HASH_ARGUMENT));
            changes(manifests.map(|it| kept(it).map(|word| (word.clone(), ())).collect()), |()| String::new())
        };
        let listed = |release: &Release| files::read(&release.content(release.manifest.files));
        let show = |file: &files::File| {
            let digest = file.digest.map_or_default(|digest| format!(", {}", &digest.hex()[..8]));
            format!("{}{digest}, {}", file.what, file.access)
        };
        let held = a.manifest.for_node();
        let (boot, others): (Vec<_>, Vec<_>) = (b.manifest.for_node().into_iter())
            .filter(|blob| !held.contains(blob))
            .partition(|blob| [b.manifest.uki, b.manifest.bootloader].contains(blob));
        let [boot_bytes, layer_bytes] = [boot, others].map(|blobs| blobs.iter().map(|blob| blob.size).sum());
        Ok(Self {
            layers: layers(manifests),
            packages: changes([packages(a)?, packages(b)?], String::clone),
            images: words(|it| &it.contents.images),
            kernel_args: words(|it| &it.kernel_args),
            files: changes([listed(a)?, listed(b)?], show),
            layer_bytes,
            boot_bytes,
        })
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = [
            ("layers", &self.layers),
            ("packages", &self.packages),
            ("container images", &self.images),
            ("kernel arguments", &self.kernel_args),
            ("files", &self.files),
        ];
        for (title, changes) in sections.into_iter().filter(|(_, changes)| !changes.is_empty()) {
            writeln!(f, "{title}:")?;
            for Change { name, from, to } in changes {
                let line = match (from, to) {
                    (Some(from), Some(to)) => format!("~ {name}  {from} -> {to}"),
                    (Some(from), None) => format!("- {name}  {from}"),
                    (None, to) => format!("+ {name}  {}", to.as_deref().unwrap_or_default()),
                };
                writeln!(f, "  {}", line.trim_end().replace(char::is_control, "?"))?;
            }
        }
        let (layers, boot) = (HumanBytes(self.layer_bytes), HumanBytes(self.boot_bytes));
        write!(f, "an upgrade moves {layers} of layers and {boot} of boot files")
    }
}
