//! Files that are whole or absent, with errors that name the path.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use anyhow::{Context, Result};

use crate::{limit::Limited, partial};

pub fn read(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    let path = path.as_ref();
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// For a file that others wrote.
pub fn read_at_most(path: impl AsRef<Path>, limit: u64) -> Result<Vec<u8>> {
    let path = path.as_ref();
    Limited::new(open(path)?, limit).into_bytes().with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn open(path: impl AsRef<Path>) -> Result<File> {
    let path = path.as_ref();
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn create_dirs(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

/// Replaces `path`, and creates its folders. A power cut leaves the old file or the new one.
pub fn write(path: impl AsRef<Path>, mode: u32, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, mode, |file| Ok(file.write_all(bytes.as_ref())?))
}

/// Like [`write`], for contents that `fill` streams. The file is open for reading too.
pub fn write_with<T>(path: impl AsRef<Path>, mode: u32, fill: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
    let path = path.as_ref();
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    create_dirs(folder)?;
    let replace = || -> Result<T> {
        let mut partial = partial::builder(folder).tempfile_in(folder)?;
        let value = fill(partial.as_file_mut())?;
        partial.as_file().set_permissions(Permissions::from_mode(mode))?;
        partial.as_file().sync_all()?;
        partial.persist(path)?;
        File::open(folder)?.sync_all()?;
        Ok(value)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Gives a new `/dev` the links to a process's own open files.
pub fn link_streams(dev: &Path) -> Result<()> {
    let links = [("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")];
    let linked = links.iter().try_for_each(|(name, target)| symlink(target, dev.join(name)));
    linked.with_context(|| format!("cannot make links in {}", dev.display()))
}
