//! Brings the image's own files in the lasting places up to date, and leaves all others alone.
//!
//! A copy gets the modification time of its original. While it has that time it is ours, and while its change time
//! is the recorded one it needs no second look.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    io,
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::file;
use kiln_spec::digest::Digest;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const RECORD: &str = "kiln/refreshed.json";
const PARTIAL: &str = "kiln/partial";

/// What earlier boots put on state, or were about to.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    format: u32,
    release: Option<Digest>,
    paths: BTreeMap<PathBuf, Placed>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Placed {
    Folder,
    File { modified: i64, changed: Option<(i64, i64)> },
}

impl Placed {
    fn planned(original: &Metadata) -> Self {
        if original.is_dir() { Self::Folder } else { Self::File { modified: original.mtime(), changed: None } }
    }

    fn found(copy: &Metadata) -> Self {
        let changed = Some((copy.ctime(), copy.ctime_nsec()));
        if copy.is_dir() { Self::Folder } else { Self::File { modified: copy.mtime(), changed } }
    }
}

/// Makes `places` on `state` hold what they hold in `image`. A full disk does not stop the boot.
pub fn refresh(image: &Path, state: &Path, places: &[&str], release: Digest) -> Result<()> {
    match try_refresh(image, &state.canonicalize()?, places, release) {
        Err(error) if error.chain().any(is_disk_full) => {
            eprintln!("kiln: {error:#}\nhint: free some space on the disk and reboot");
            Ok(())
        }
        result => result,
    }
}

fn is_disk_full(cause: &(dyn std::error::Error + 'static)) -> bool {
    cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::StorageFull)
}

fn try_refresh(image: &Path, state: &Path, places: &[&str], release: Digest) -> Result<()> {
    let originals = list(image, places)?;
    let old = load(&state.join(RECORD))?;
    let save = |record: &Record| file::write(state.join(RECORD), 0o600, serde_json::to_vec(record)?);
    for place in places {
        file::create_dirs(state.join(place))?;
    }

    let mut saved = old.clone();
    if old.release != Some(release) {
        // Deepest first, so that a folder is empty when its turn comes.
        for (path, placed) in old.paths.iter().rev() {
            if originals.get(path).is_none_or(|original| original.is_dir() != (*placed == Placed::Folder)) {
                remove_if_ours(&state.join(path), *placed)?;
            }
        }
        sync(state)?;
        // Recorded ahead, so that a later image knows these files as ours even if the power fails now.
        let paths = originals.iter().map(|(path, original)| (path.clone(), Placed::planned(original))).collect();
        saved = Record { format: FORMAT, release: Some(release), paths };
        save(&saved)?;
    }

    let mut new = Record { paths: BTreeMap::new(), ..saved };
    for (path, original) in &originals {
        let outcome = place(&image.join(path), original, state, path, saved.paths.get(path).copied());
        let outcome = outcome.with_context(|| format!("cannot refresh /{}", path.display()))?;
        new.paths.extend(outcome.map(|placed| (path.clone(), placed)));
    }
    if new != saved {
        sync(state)?;
        save(&new)?;
    }
    Ok(())
}

/// Everything in `places`, each folder before what it holds.
fn list(image: &Path, places: &[&str]) -> Result<BTreeMap<PathBuf, Metadata>> {
    let entries = places.iter().flat_map(|place| walkdir::WalkDir::new(image.join(place)));
    entries
        .map(|entry| {
            let path = entry?.into_path();
            Ok((path.strip_prefix(image)?.to_owned(), path.symlink_metadata()?))
        })
        .collect()
}

/// A record that is missing or unreadable only means that everything is copied again.
fn load(path: &Path) -> Result<Record> {
    let json: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap_or_default()).unwrap_or_default();
    let format = json["format"].as_u64().unwrap_or_default();
    ensure!(
        format <= u64::from(FORMAT),
        "this disk's state has format {format}, and this image knows only {FORMAT}\nhint: boot a newer image"
    );
    Ok(serde_json::from_value(json).unwrap_or_default())
}

/// Whether `path` is reached through real folders. A link that someone left on state could lead anywhere.
fn lies_in_folders(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.is_dir() && parent.canonicalize().is_ok_and(|real| real == parent))
}

fn remove_if_ours(path: &Path, placed: Placed) -> Result<()> {
    let Some(found) = path.symlink_metadata().ok().filter(|_| lies_in_folders(path)) else { return Ok(()) };
    match placed {
        // Fails while it holds what others wrote.
        Placed::Folder => drop(fs::remove_dir(path)),
        Placed::File { modified, .. } if !found.is_dir() && found.mtime() == modified => {
            fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Placed::File { .. } => {}
    }
    Ok(())
}

/// Makes `path` on `state` like `source`, unless what others wrote is in the way.
fn place(
    source: &Path,
    original: &Metadata,
    state: &Path,
    path: &Path,
    last: Option<Placed>,
) -> Result<Option<Placed>> {
    let target = state.join(path);
    if !lies_in_folders(&target) {
        return Ok(None);
    }
    let found = target.symlink_metadata().ok();
    if found.as_ref().is_some_and(|found| found.is_dir() != original.is_dir()) {
        eprintln!("kiln: /{} is not refreshed from the image: something else is in its place", path.display());
        return Ok(None);
    }
    if original.is_dir() {
        fs::create_dir_all(&target)?;
        copy_attributes(source, original, &target)?;
    } else if found.is_none_or(|found| Some(Placed::found(&found)) != last) {
        let partial = state.join(PARTIAL);
        fs::remove_file(&partial).ok();
        copy(source, original, &partial).inspect_err(|_| drop(fs::remove_file(&partial)))?;
        fs::rename(&partial, &target)?;
    }
    Ok(Some(Placed::found(&target.symlink_metadata()?)))
}

fn copy(source: &Path, original: &Metadata, target: &Path) -> io::Result<()> {
    match FileType::from_raw_mode(original.mode()) {
        FileType::RegularFile => drop(fs::copy(source, target)?),
        FileType::Symlink => symlink(fs::read_link(source)?, target)?,
        special => rustix::fs::mknodat(CWD, target, special, Mode::empty(), original.rdev())?,
    }
    copy_attributes(source, original, target)?;
    let time = Timespec { tv_sec: original.mtime(), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, target, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// The owner goes first, because changing it clears setuid bits and capabilities.
fn copy_attributes(source: &Path, original: &Metadata, target: &Path) -> io::Result<()> {
    lchown(target, Some(original.uid()), Some(original.gid()))?;
    if !original.is_symlink() {
        fs::set_permissions(target, original.permissions())?;
    }
    for name in xattr::list(source)? {
        xattr::set(target, &name, &xattr::get(source, &name)?.unwrap_or_default())?;
    }
    Ok(())
}

fn sync(state: &Path) -> Result<()> {
    rustix::fs::syncfs(file::open(state)?).context("cannot write state to the disk")
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{File, Permissions},
        os::unix::fs::PermissionsExt,
        time::{Duration, UNIX_EPOCH},
    };

    use tempfile::{TempDir, tempdir};

    use super::*;

    fn image(files: &[(&str, &str)]) -> TempDir {
        let image = tempdir().unwrap();
        file::create_dirs(image.path().join("opt")).unwrap();
        for (path, text) in files {
            let path = image.path().join(path);
            file::write(&path, 0o644, text).unwrap();
            File::open(path).unwrap().set_modified(UNIX_EPOCH + Duration::from_secs(1000)).unwrap();
        }
        image
    }

    fn boot(image: &TempDir, state: &TempDir) {
        refresh(image.path(), state.path(), &["opt"], Digest::of(image.path().to_str().unwrap())).unwrap();
    }

    fn files(state: &TempDir) -> Vec<String> {
        let entries = walkdir::WalkDir::new(state.path().join("opt")).min_depth(1).sort_by_file_name();
        let describe = |entry: walkdir::DirEntry| {
            let text = fs::read_to_string(entry.path()).map_or_default(|text| format!("={text}"));
            format!("{}{text}", entry.path().strip_prefix(state.path()).unwrap().display())
        };
        entries.into_iter().map(|entry| describe(entry.unwrap())).collect()
    }

    #[test]
    fn a_new_image_replaces_its_own_files_and_no_others() {
        let state = tempdir().unwrap();
        let old = [("opt/a", "1"), ("opt/gone/b", "1"), ("opt/shared/c", "1"), ("opt/taken", "1"), ("opt/turns", "1")];
        boot(&image(&old), &state);
        fs::write(state.path().join("opt/shared/theirs"), "x").unwrap();
        fs::write(state.path().join("opt/taken"), "x").unwrap();
        boot(&image(&[("opt/a", "2"), ("opt/turns/d", "2")]), &state);
        let expected = ["opt/a=2", "opt/shared", "opt/shared/theirs=x", "opt/taken=x", "opt/turns", "opt/turns/d=2"];
        assert_eq!(files(&state), expected);
    }

    #[test]
    fn a_changed_or_deleted_copy_is_restored_and_an_unchanged_one_is_not_written() {
        let (image, state) = (image(&[("opt/a", "1"), ("opt/b", "1"), ("opt/c", "1")]), tempdir().unwrap());
        let inode = |path: &str| state.path().join(path).metadata().unwrap().ino();
        boot(&image, &state);
        let before = (inode("opt/c"), inode(RECORD));
        boot(&image, &state);
        assert_eq!((inode("opt/c"), inode(RECORD)), before);
        fs::write(state.path().join("opt/a"), "x").unwrap();
        fs::remove_file(state.path().join("opt/b")).unwrap();
        boot(&image, &state);
        assert_eq!(files(&state), ["opt/a=1", "opt/b=1", "opt/c=1"]);
    }

    #[test]
    fn modes_xattrs_and_links_are_copied() {
        let (image, state) = (image(&[("opt/bin/tool", "1")]), tempdir().unwrap());
        let tool = image.path().join("opt/bin/tool");
        fs::set_permissions(&tool, Permissions::from_mode(0o4750)).unwrap();
        fs::set_permissions(image.path().join("opt/bin"), Permissions::from_mode(0o1770)).unwrap();
        xattr::set(&tool, "user.note", b"kept").unwrap();
        symlink("/nowhere", image.path().join("opt/link")).unwrap();
        boot(&image, &state);
        let mode = |path: &str| state.path().join(path).metadata().unwrap().mode() & 0o7777;
        assert_eq!((mode("opt/bin"), mode("opt/bin/tool")), (0o1770, 0o4750));
        assert_eq!(xattr::get(state.path().join("opt/bin/tool"), "user.note").unwrap().unwrap(), b"kept");
        assert_eq!(fs::read_link(state.path().join("opt/link")).unwrap(), Path::new("/nowhere"));
    }

    #[test]
    fn a_link_on_state_is_never_followed() {
        let (state, outside) = (tempdir().unwrap(), image(&[("opt/old", "theirs")]));
        boot(&image(&[("opt/moved/old", "1")]), &state);
        fs::remove_dir_all(state.path().join("opt/moved")).unwrap();
        symlink(outside.path().join("opt"), state.path().join("opt/moved")).unwrap();
        boot(&image(&[("opt/moved/new", "2")]), &state);
        assert_eq!(files(&outside), ["opt/old=theirs"]);
    }

    #[test]
    fn copies_that_a_power_cut_left_unrecorded_are_made_again_and_still_count_as_ours() {
        let (first, state) = (image(&[("opt/a", "1"), ("opt/b", "1")]), tempdir().unwrap());
        let cut_power = || {
            let mut record = load(&state.path().join(RECORD)).unwrap();
            record.paths.iter_mut().for_each(|(path, placed)| {
                *placed = Placed::planned(&first.path().join(path).metadata().unwrap());
            });
            fs::write(state.path().join(RECORD), serde_json::to_vec(&record).unwrap()).unwrap();
            fs::write(state.path().join("opt/a"), "").unwrap();
            fs::write(state.path().join(PARTIAL), "half").unwrap();
        };
        boot(&first, &state);
        cut_power();
        boot(&first, &state);
        assert_eq!(files(&state), ["opt/a=1", "opt/b=1"]);
        cut_power();
        boot(&image(&[("opt/a", "2")]), &state);
        assert_eq!(files(&state), ["opt/a=2"]);
    }

    #[test]
    fn state_of_a_newer_format_is_refused() {
        let (image, state) = (image(&[("opt/a", "1")]), tempdir().unwrap());
        file::write(state.path().join(RECORD), 0o600, r#"{"format": 2}"#).unwrap();
        let error = refresh(image.path(), state.path(), &["opt"], Digest::of("")).unwrap_err();
        assert!(error.to_string().contains("format 2"), "{error}");
        assert!(!state.path().join("opt").exists());
    }
}
