//! Which layer each installed file belongs to, read from dpkg's own records.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::packages::{STATUS, needed_by};
use crate::{
    format::control::Package,
    lock::Inputs,
    tree::{self, Kind, Tree},
};

/// For each path that a package brought, the index of the first layer whose dependencies need that package, and its name.
pub type Packaged = HashMap<String, (usize, String)>;

pub fn of_paths(inputs: Inputs<'_>, installed: &Tree) -> Result<Packaged> {
    let packages = Package::parse_all(&installed.read_text(STATUS)?, |_| true)?;
    let diversions = installed.read_text("/var/lib/dpkg/diversions").unwrap_or_default();
    let diversions: Vec<&str> = diversions.lines().collect();
    let diversions: HashMap<&str, (&str, &str)> =
        diversions.as_chunks::<3>().0.iter().map(|row| (row[0], (row[1], row[2]))).collect();
    let (mut owners, mut last) = (HashMap::new(), <(String, String)>::default());
    for (layer, package) in layers(inputs, &packages)? {
        let lists = [
            format!("/var/lib/dpkg/info/{}.list", package.name),
            format!("/var/lib/dpkg/info/{}:amd64.list", package.name),
        ];
        let list = lists
            .iter()
            .find(|list| installed.get(list).is_some())
            .with_context(|| format!("dpkg did not install {package}"))?;
        for path in installed.read_text(list)?.lines() {
            let diverted = diversions.get(path).filter(|(_, by)| *by != package.name);
            let (folder, name) = tree::split(diverted.map_or(path, |(to, _)| to));
            // A list has the files of one folder together.
            if last.0 != folder {
                last = (folder.to_owned(), installed.resolve(folder)?);
            }
            owners.entry(tree::join(&last.1, name)).or_insert_with(|| (layer, package.name.clone()));
        }
    }
    keep_link_groups_whole(installed, &mut owners);
    Ok(owners)
}

/// Lowest layer first.
fn layers<'a>(inputs: Inputs<'_>, packages: &'a [Package]) -> Result<Vec<(usize, &'a Package)>> {
    let mut layer_of = vec![None; packages.len()];
    for (index, layer) in inputs.profile.layers.iter().enumerate() {
        for package in needed_by(inputs, [layer], packages)? {
            layer_of[package].get_or_insert(index);
        }
    }
    // A package can be left over where a choice was met twice.
    let mut layers: Vec<_> = layer_of.into_iter().map(Option::unwrap_or_default).zip(packages).collect();
    layers.sort_by_key(|(layer, _)| *layer);
    Ok(layers)
}

/// A hard link cannot span two blobs.
fn keep_link_groups_whole(installed: &Tree, owners: &mut Packaged) {
    let mut groups: HashMap<&str, Vec<&str>> = HashMap::new();
    for (path, entry) in installed.iter() {
        if let Kind::File { link_group: Some(group), .. } = &entry.kind {
            groups.entry(group).or_default().push(path);
        }
    }
    for paths in groups.values() {
        if let Some(owner) = paths.iter().filter_map(|path| owners.get(*path)).min().cloned() {
            owners.extend(paths.iter().map(|&path| (path.to_owned(), owner.clone())));
        }
    }
}
