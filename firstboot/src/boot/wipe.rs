//! Empties state for a reimage, before anything uses it and before any data disk is mounted in it.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use kiln_plumbing::file;

use super::trial::METADATA;

/// On state. It goes last, so the next boot finishes what a power cut has stopped.
pub const ORDER: &str = "var/lib/kiln/wipe";

pub fn if_ordered(state: &Path) -> Result<()> {
    let order = state.join(ORDER);
    if !order.exists() {
        return Ok(());
    }
    let kept = [order.clone(), state.join(METADATA), state.join("lost+found")];
    // A pod may have nested more folders than can be open at once.
    for entry in walkdir::WalkDir::new(state).min_depth(1).max_open(64).contents_first(true).into_iter().flatten() {
        let path = entry.path();
        if !kept.iter().any(|kept| kept.starts_with(path)) {
            // A file that was made immutable must not keep the node from booting.
            let removed = if entry.file_type().is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) };
            removed.unwrap_or_else(|error| eprintln!("kiln: cannot wipe {}: {error}", path.display()));
        }
    }
    let sync = || rustix::fs::syncfs(file::open(state)?).context("cannot wipe state");
    sync()?;
    fs::remove_file(order)?;
    sync()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wipe_leaves_the_metadata_alone_and_follows_no_link() {
        let [state, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        for path in [METADATA, "var/lib/kiln/state.json", "var/lib/etcd/member/wal", "kiln/machine-id"] {
            file::write(state.path().join(path), 0o600, "x").unwrap();
        }
        fs::write(outside.path().join("data"), "x").unwrap();
        std::os::unix::fs::symlink(outside.path(), state.path().join("var/link")).unwrap();
        let count =
            || walkdir::WalkDir::new(&state).into_iter().flatten().filter(|it| !it.file_type().is_dir()).count();
        if_ordered(state.path()).unwrap();
        assert_eq!(count(), 5);
        fs::write(state.path().join(ORDER), "").unwrap();
        if_ordered(state.path()).unwrap();
        assert!(count() == 1 && state.path().join(METADATA).exists() && outside.path().join("data").exists());
    }
}
