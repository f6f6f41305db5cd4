//! Downloads and intermediate results, kept between builds.
//!
//! Every file lies under its digest and is checked when it is read, so nothing here needs to reach the disk in
//! order, and any part may be deleted between builds.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use kiln_plumbing::file;
use kiln_spec::{digest::Digest, release::Blob};
use rayon::prelude::*;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tempfile::NamedTempFile;
use walkdir::{WalkDir, os::unix::MetadataExt};

use crate::{
    folder,
    tree::{Content, Listing, Tree},
};

const CODE: &str = env!("KILN_CODE_FINGERPRINT");

#[derive(Clone, Serialize, Deserialize)]
pub struct Cache {
    root: PathBuf,
}

/// What some work gave for the inputs `key`.
#[derive(Serialize, Deserialize)]
struct Memo {
    key: Digest,
    value: Blob,
    /// The files of a tree whose listing is `value`.
    parts: Vec<Blob>,
}

impl Cache {
    /// `KILN_CACHE`, or the XDG cache folder.
    pub fn open() -> Result<Self> {
        let named = std::env::var_os("KILN_CACHE").filter(|root| !root.is_empty()).map(PathBuf::from);
        let root = named.or_else(|| Some(dirs::cache_dir()?.join("kiln")));
        Self::at(&root.context("there is no home folder for the cache\nhint: set KILN_CACHE")?)
    }

    pub fn at(root: &Path) -> Result<Self> {
        let cache = Self { root: std::path::absolute(root)? };
        [cache.downloads(), cache.objects(), cache.memos(), cache.scratch()].iter().try_for_each(file::create_dirs)?;
        Ok(cache)
    }

    pub fn downloads(&self) -> PathBuf {
        self.root.join("downloads")
    }

    /// Where sandboxes have their trees.
    pub fn scratch(&self) -> PathBuf {
        self.root.join("scratch")
    }

    fn objects(&self) -> PathBuf {
        self.root.join("objects")
    }

    fn memos(&self) -> PathBuf {
        self.root.join("results")
    }

    /// Keeps [`Cache::collect_garbage`] away for as long as the result lives.
    pub fn hold(&self) -> Result<File> {
        folder::share(&self.root)
    }

    pub fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.root)
    }

    pub fn object(&self, blob: Blob) -> Content {
        Content::stored(self.objects().join(blob.digest.hex()), blob)
    }

    /// A file that goes away unless it is kept.
    pub fn temporary(&self) -> Result<NamedTempFile> {
        folder::partial_file(&self.objects())
    }

    /// Stores what `fill` writes.
    pub fn put(&self, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<Content> {
        let mut partial = self.temporary()?;
        fill(partial.as_file_mut()).with_context(|| format!("cannot fill the cache {}", self.root.display()))?;
        partial.rewind()?;
        let (digest, size) = Digest::of_reader(partial.as_file())?;
        partial.persist(self.objects().join(digest.hex()))?;
        Ok(self.object(Blob { digest, size }))
    }

    pub fn put_bytes(&self, bytes: &[u8]) -> Result<Content> {
        self.put(|out| Ok(out.write_all(bytes)?))
    }

    /// Moves the file at `path`, which is on the cache's file system, into the cache.
    pub fn adopt(&self, path: &Path) -> Result<Content> {
        let blob = Content::from_file(path)?.blob();
        fs::rename(path, self.objects().join(blob.digest.hex()))?;
        Ok(self.object(blob))
    }

    /// Stores the contents of `tree` that the cache lacks, so that its listing is enough to find them.
    pub fn keep(&self, tree: &Tree) -> Result<Listing> {
        let missing = tree.iter().filter_map(|(_, entry)| entry.content()).filter(|content| !self.has(content.blob()));
        missing
            .collect::<Vec<_>>()
            .par_iter()
            .try_for_each(|content| self.put(|out| content.copy_to(out)).map(drop))?;
        Ok(tree.listing())
    }

    pub fn tree(&self, listing: Listing) -> Tree {
        listing.into_tree(|blob| self.object(blob))
    }

    /// The file that `make` stored for `inputs`, now or in an earlier build.
    pub fn memo(&self, inputs: &impl Serialize, make: impl FnOnce() -> Result<Content>) -> Result<Content> {
        self.remember(versioned_key(inputs)?, || Ok((make()?, Vec::new())))
    }

    /// The value that `make` gave for `inputs`, now or in an earlier build.
    pub fn memo_value<T: Serialize + DeserializeOwned>(
        &self,
        inputs: &impl Serialize,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let stored = self.memo(inputs, || self.put_bytes(&serde_json::to_vec(&make()?)?))?;
        Ok(serde_json::from_slice(&stored.read()?)?)
    }

    /// Has `write` make `paths` from `inputs`, unless it did so before and nothing has touched them since.
    pub fn refresh(
        &self,
        inputs: &impl Serialize,
        paths: &[PathBuf],
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.recall(versioned_key(&(inputs, marks(paths)))?)?.is_none() {
            write()?;
            self.memo_value(&(inputs, marks(paths)), || Ok(()))?;
        }
        Ok(())
    }

    /// The tree that `make` gave for `inputs`, now or in an earlier build.
    pub fn memo_tree(&self, inputs: &impl Serialize, make: impl FnOnce() -> Result<Tree>) -> Result<Tree> {
        self.lasting_tree(&versioned_key(inputs)?, make)
    }

    /// Like [`Cache::memo_tree`], for slow work that `inputs` alone decide: another version of Kiln finds it too.
    pub fn lasting_tree(&self, inputs: &impl Serialize, make: impl FnOnce() -> Result<Tree>) -> Result<Tree> {
        // The listing of a sample tells how this version stores trees.
        let listing = self.remember(key(&(Tree::default().listing(), inputs))?, || {
            let tree = make()?;
            let listing = serde_json::to_vec(&self.keep(&tree)?)?;
            let parts = tree.iter().filter_map(|(_, entry)| entry.content().map(Content::blob));
            Ok((self.put_bytes(&listing)?, parts.collect()))
        })?;
        Ok(self.tree(serde_json::from_slice(&listing.read()?)?))
    }

    fn remember(&self, key: Digest, make: impl FnOnce() -> Result<(Content, Vec<Blob>)>) -> Result<Content> {
        if let Some(value) = self.recall(key)? {
            return Ok(value);
        }
        let (value, parts) = make()?;
        let mut partial = folder::partial_file(&self.memos())?;
        let written = partial.write_all(&serde_json::to_vec(&Memo { key, value: value.blob(), parts })?);
        written.with_context(|| format!("cannot fill the cache {}", self.root.display()))?;
        partial.persist(self.memos().join(key.hex()))?;
        Ok(value)
    }

    fn recall(&self, key: Digest) -> Result<Option<Content>> {
        let path = self.memos().join(key.hex());
        let is_whole =
            |memo: &Memo| memo.key == key && memo.parts.par_iter().chain([&memo.value]).all(|blob| self.has(*blob));
        let Some(memo) = read_memo(&path).filter(is_whole) else { return Ok(None) };
        file::open(&path)?.set_modified(SystemTime::now())?;
        Ok(Some(self.object(memo.value)))
    }

    fn has(&self, blob: Blob) -> bool {
        fs::metadata(self.objects().join(blob.digest.hex())).is_ok_and(|found| found.len() == blob.size)
    }

    /// Deletes every file that does not match its digest, and counts them.
    pub fn remove_damaged(&self) -> Result<usize> {
        let files = [folder::list(&self.objects())?, folder::list(&self.downloads())?].concat();
        let is_damaged = |path: &&PathBuf| {
            folder::digest_in_name(path).is_some_and(|named| !Content::from_file(path).is_ok_and(|c| c.digest == named))
        };
        let damaged: Vec<&PathBuf> = files.par_iter().filter(is_damaged).collect();
        folder::remove_files(damaged.iter().copied())?;
        Ok(damaged.len())
    }

    /// Deletes results that were last used more than `age` ago, and what killed builds left. Returns the bytes freed.
    pub fn collect_garbage(&self, age: Duration, downloads_too: bool) -> Result<u64> {
        let _alone = folder::own(&self.root)?;
        let is_recent = |path: &Path| {
            fs::metadata(path).and_then(|m| m.modified()).is_ok_and(|time| time + age > SystemTime::now())
        };
        let mut garbage = Vec::new();
        let mut needed = HashSet::new();
        for path in folder::list(&self.memos())? {
            match read_memo(&path).filter(|_| is_recent(&path)) {
                Some(memo) => needed.extend(memo.blobs().map(|blob| blob.digest)),
                None => garbage.push(path),
            }
        }
        garbage.extend(folder::unneeded(&self.objects(), &needed)?);
        garbage.extend(folder::list(&self.downloads())?.into_iter().filter(|p| downloads_too || folder::is_partial(p)));
        folder::remove_files(&garbage)
    }
}

impl Memo {
    fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.parts.iter().copied().chain([self.value])
    }
}

fn key(inputs: &impl Serialize) -> Result<Digest> {
    Ok(Digest::of(serde_json::to_vec(inputs)?))
}

/// For a result that other code might make differently.
fn versioned_key(inputs: &impl Serialize) -> Result<Digest> {
    key(&(CODE, inputs))
}

/// What any write to these files or folders changes. No program can set the last two.
fn marks(paths: &[PathBuf]) -> Vec<(u64, u64, u64, i64, i64)> {
    let found = paths.iter().flat_map(|path| WalkDir::new(path).sort_by_file_name());
    let found = found.filter_map(|entry| entry.ok()?.metadata().ok());
    found.map(|it| (it.dev(), it.ino(), it.size(), it.ctime(), it.ctime_nsec())).collect()
}

fn read_memo(path: &Path) -> Option<Memo> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}
