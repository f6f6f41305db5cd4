//! Trees read from real folders, and written to them.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File, Metadata, Permissions},
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use rustix::fs::{major, minor};

use super::{Content, Entry, Kind, Tree};

/// The host's security module puts this on every file.
const HOST_LABEL: &str = "security.selinux";

/// Something in a real folder.
pub struct Found {
    pub path: PathBuf,
    pub metadata: Metadata,
}

impl Tree {
    /// Reads `folder` as the root of a tree. `content` is asked once for each regular file, whatever its names.
    pub fn scan(folder: &Path, content: impl Fn(&Found) -> Result<Content> + Sync) -> Result<Self> {
        let mut firsts: Vec<(String, Found)> = Vec::new();
        let mut further_names: Vec<(String, usize)> = Vec::new();
        let mut inodes = HashMap::new();
        for item in walkdir::WalkDir::new(folder).sort_by_file_name() {
            let item = item?;
            let relative = item.path().strip_prefix(folder)?.to_str();
            let name = format!("/{}", relative.with_context(|| format!("{} is not UTF-8", item.path().display()))?);
            let metadata = if item.depth() == 0 { fs::metadata(folder)? } else { item.path().symlink_metadata()? };
            if metadata.is_file() && metadata.nlink() > 1 {
                let first = *inodes.entry((metadata.dev(), metadata.ino())).or_insert(firsts.len());
                if first < firsts.len() {
                    further_names.push((name, first));
                    continue;
                }
            }
            firsts.push((name, Found { path: item.into_path(), metadata }));
        }
        let read = |found: &Found| entry(found, &content).with_context(|| found.path.display().to_string());
        let entries = firsts.par_iter().map(|(name, found)| Ok((name.clone(), read(found)?)));
        let mut tree = Self { entries: entries.collect::<Result<_>>()? };
        for (name, first) in further_names {
            tree.link(&firsts[first].0, &name)?;
        }
        Ok(tree)
    }

    /// Gives the file at `existing` the further name `path`.
    pub fn link(&mut self, existing: &str, path: &str) -> Result<()> {
        let entry = self.get_mut(existing).filter(|entry| !entry.is_dir());
        let entry = entry.with_context(|| format!("{path} is a hard link to {existing}, which is not there"))?;
        if let Kind::File { link_group, .. } = &mut entry.kind {
            link_group.get_or_insert_with(|| existing.to_owned());
        }
        let entry = entry.clone();
        self.insert(path, entry)
    }

    /// Fills the empty `folder`. Devices and FIFOs are left out: a user namespace cannot make the former.
    pub fn write_to(&self, folder: &Path) -> Result<()> {
        let place = |path: &str| folder.join(&path[1..]);
        let failed = |path: &str| format!("cannot write {}", place(path).display());
        let mut groups = HashMap::new();
        let (mut leaves, mut links) = (Vec::new(), Vec::new());
        for (path, entry) in self.iter() {
            match &entry.kind {
                Kind::Dir => create(&place(path), entry).with_context(|| failed(path))?,
                Kind::File { link_group: Some(group), .. } if *groups.entry(group).or_insert(path) != path => {
                    links.push((groups[group], path));
                }
                _ => leaves.push((path, entry)),
            }
        }
        leaves.par_iter().try_for_each(|(path, entry)| create(&place(path), entry).with_context(|| failed(path)))?;
        links.iter().try_for_each(|(first, path)| fs::hard_link(place(first), place(path)).context(failed(path)))
    }
}

fn entry(found: &Found, content: impl Fn(&Found) -> Result<Content>) -> Result<Entry> {
    let Found { path, metadata } = found;
    let mut xattrs = BTreeMap::new();
    for name in xattr::list(path).into_iter().flatten().filter(|name| name != HOST_LABEL) {
        xattrs.insert(name.to_string_lossy().into_owned(), xattr::get(path, &name)?.unwrap_or_default());
    }
    let (major, minor) = (major(metadata.rdev()), minor(metadata.rdev()));
    let kind = match metadata.file_type() {
        kind if kind.is_dir() => Kind::Dir,
        kind if kind.is_file() => Kind::File { content: content(found)?, link_group: None },
        kind if kind.is_symlink() => Kind::Symlink(fs::read_link(path)?.to_str().context("not UTF-8")?.to_owned()),
        kind if kind.is_char_device() => Kind::CharDevice { major, minor },
        kind if kind.is_block_device() => Kind::BlockDevice { major, minor },
        kind if kind.is_fifo() => Kind::Fifo,
        _ => bail!("an image cannot hold a socket"),
    };
    Ok(Entry { kind, mode: u16::try_from(metadata.mode() & 0o7777)?, uid: metadata.uid(), gid: metadata.gid(), xattrs })
}

fn create(path: &Path, entry: &Entry) -> Result<()> {
    match &entry.kind {
        Kind::Dir => fs::create_dir_all(path)?,
        Kind::File { content, .. } => content.copy_to(File::create_new(path)?)?,
        Kind::Symlink(target) => {
            symlink(target, path)?;
            return Ok(lchown(path, Some(entry.uid), Some(entry.gid))?);
        }
        Kind::CharDevice { .. } | Kind::BlockDevice { .. } | Kind::Fifo => return Ok(()),
    }
    // In this order, because a change of owner clears setuid bits and capabilities.
    lchown(path, Some(entry.uid), Some(entry.gid))?;
    fs::set_permissions(path, Permissions::from_mode(entry.mode.into()))?;
    let mut settable = entry.xattrs.iter().filter(|(name, _)| !name.starts_with("trusted."));
    Ok(settable.try_for_each(|(name, value)| xattr::set(path, name, value))?)
}
