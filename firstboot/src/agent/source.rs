//! Finds the node's metadata, and keeps a copy on `state`.

use std::{
    fs::{self, DirBuilder},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use kiln_plumbing::{file, process::Run};
use kiln_spec::{
    container::SEED_PATH,
    esp,
    metadata::{Metadata, nocloud},
    status::Standing,
};

use super::{
    console::Console,
    effects, host,
    node::Agent,
    progress::{Notice, say},
    state::{self, Store},
};
use crate::{
    boot::machine::disk::Disk,
    fetch::Fetcher,
    install::esp::Esp,
    platform::Platform,
    seed::{self, Seed},
};

const NEXT_LOOK: Duration = Duration::from_secs(2);

/// Changes nothing on the node until it has metadata that it can use.
pub fn wait_for_metadata(platform: Platform, console: &mut Console) -> Agent {
    say("step metadata");
    let mut notice = Notice::default();
    loop {
        match look(platform) {
            Ok(agent) => return agent,
            Err(error) => {
                notice.say(&format!("step metadata failed: {error:#}"), "\nlooking again every 2 s");
                console.show_search(&error);
            }
        }
        thread::sleep(NEXT_LOOK);
    }
}

fn look(platform: Platform) -> Result<Agent> {
    let open = || Store::open(Path::new(state::FOLDER));
    let standing = open()?.read(|state| state.standing);
    let stored = state::read_if_there(copy_path())?.map(|json| Metadata::from_json(&String::from_utf8(json)?));
    let stored = stored.transpose().with_context(|| format!("cannot use {}", copy_path().display()))?;
    let stored = if stored.is_none() { installed(platform)? } else { stored };
    let start = |metadata: Metadata| {
        let agent = Agent::new(platform, metadata.clone(), open()?)?;
        keep(&metadata)?;
        agent.progress.note("install", forget_installed(platform));
        if !metadata.may_found && standing == Standing::Blank {
            agent.set_standing(Standing::Joining)?;
        }
        let settings = &metadata.settings;
        say(format_args!("this is {} {} of cluster {}", settings.node.role, settings.node.name, settings.cluster.name));
        Ok(agent)
    };
    let from_volume = || -> Result<Option<Agent>> {
        let Some(seed) = offer(platform, stored.is_none())? else { return Ok(None) };
        let mut offered = read(&seed, platform)?;
        match &stored {
            Some(stored) if supersedes(&offered, stored, standing)? => {}
            // The site's own files have no generation.
            Some(stored) => offered = Metadata { site_network: offered.site_network, ..stored.clone() },
            None => drop(host::network::choose_cards(host::network::in_effect(&offered).0, &platform.cards()?)?),
        }
        start(offered).map(Some)
    };
    let outcome = from_volume().context("the seed is refused");
    match (outcome, stored) {
        (Ok(Some(agent)), _) => Ok(agent),
        (outcome, Some(stored)) => start(stored).inspect(|agent| agent.progress.note("metadata", outcome.map(drop))),
        (Err(error), None) => Err(error),
        (Ok(None), None) => Err(anyhow!(
            "there is no volume labelled {} or config-2, and no NoCloud URL\nhint: write one with `kiln seed NODE -o FILE`, and attach it",
            nocloud::LABEL
        )),
    }
}

/// A URL is asked only by a `blank` node: a member's network may have no DHCP, and must not wait for it.
fn offer(platform: Platform, blank: bool) -> Result<Option<Seed>> {
    if platform == Platform::Container {
        return Seed::from_folder(Path::new(SEED_PATH)).map(Some);
    }
    let labels = seed::LABELS.iter().flat_map(|label| [label.to_uppercase(), label.to_lowercase()]);
    let find = || labels.clone().map(|label| Path::new("/dev/disk/by-label").join(label)).find(|path| path.exists());
    let device = find().or_else(|| {
        // A timeout only means that the volume is looked for without the slowest device.
        Command::new("udevadm").args(["settle", "--timeout=30"]).run().ok();
        find()
    });
    match (device, seed::named_url().filter(|_| blank)) {
        (Some(device), _) => Seed::from_volume(&device).map(Some),
        (None, Some(url)) => {
            host::network::ask_dhcp()?;
            Seed::from_url(&Fetcher::new(&file::read("/etc/ssl/certs/ca-certificates.crt")?), &url).map(Some)
        }
        (None, None) => Ok(None),
    }
}

fn read(seed: &Seed, platform: Platform) -> Result<Metadata> {
    let (metadata, ignored) = seed.read(&platform.cards()?)?;
    if !ignored.is_empty() {
        say(format_args!("warning: Kiln does not act on these parts of the seed: {}", ignored.join("; ")));
    }
    Ok(metadata)
}

/// The EFI system partition, if the installer's seed is still on it.
fn with_installed(platform: Platform) -> Result<Option<Esp>> {
    let esp = (platform == Platform::Machine).then(|| Esp::mount(&Disk::running()?.0, false)).transpose()?;
    Ok(esp.filter(|esp| esp.at(esp::SEED).exists()))
}

fn installed(platform: Platform) -> Result<Option<Metadata>> {
    let read = |esp: Esp| read(&Seed::from_folder(&esp.at(esp::SEED))?, platform);
    with_installed(platform)?.map(read).transpose().context("the seed that the installer left is refused")
}

/// Firmware and its shell can read that partition, so the secrets are overwritten once `state` has them.
fn forget_installed(platform: Platform) -> Result<()> {
    if with_installed(platform)?.is_none() {
        return Ok(());
    }
    let esp = Esp::mount(&Disk::running()?.0, true)?;
    for entry in walkdir::WalkDir::new(esp.at(esp::SEED)).into_iter().flatten().filter(|it| it.file_type().is_file()) {
        let mut file = fs::File::options().write(true).open(entry.path())?;
        file.write_all(&vec![0; file.metadata()?.len().try_into()?])?;
        file.sync_all()?;
    }
    state::remove_if_there(esp.at(esp::SEED))?;
    esp.sync()
}

/// Whether what a volume offers replaces the node's copy. What must never do so is an error.
fn supersedes(offered: &Metadata, stored: &Metadata, standing: Standing) -> Result<bool> {
    ensure!(
        offered.cluster_id == stored.cluster_id,
        "it is for cluster {} ({}), and this node belongs to {} ({})\nhint: wipe the node to move it",
        offered.settings.cluster.name,
        offered.cluster_id,
        stored.settings.cluster.name,
        stored.cluster_id
    );
    let is_current = offered.settings.generation >= stored.settings.generation;
    if is_current && matches!(standing, Standing::Founding | Standing::Member) {
        effects::refuse_unfit(&effects::plan(&stored.settings, &offered.settings))?;
    }
    Ok(is_current)
}

pub fn keep(metadata: &Metadata) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(state::FOLDER).context(state::FOLDER)?;
    state::put(copy_path(), 0o600, serde_json::to_vec_pretty(metadata)?).map(drop)
}

fn copy_path() -> PathBuf {
    Path::new(state::FOLDER).join("metadata.json")
}

#[cfg(test)]
mod tests {
    use kiln_spec::{metadata::example, name::ClusterId};

    use super::*;

    fn generation(generation: u64) -> Metadata {
        let mut metadata = example();
        metadata.settings.generation = generation;
        metadata
    }

    #[test]
    fn the_highest_generation_wins_and_the_volume_wins_a_tie() {
        let wins = |offered| supersedes(&generation(offered), &generation(2), Standing::Member).unwrap();
        assert_eq!([1, 2, 3].map(wins), [false, true, true]);
    }

    #[test]
    fn another_clusters_metadata_is_refused_whatever_its_generation() {
        let foreign = Metadata { cluster_id: ClusterId::from_bytes([9; 16]), ..generation(9) };
        assert!(supersedes(&foreign, &example(), Standing::Blank).unwrap_err().to_string().contains("belongs to"));
    }

    #[test]
    fn a_member_does_not_become_another_node() {
        let mut other = generation(1);
        other.settings.node.name = "cp-2".parse().unwrap();
        assert!(supersedes(&other, &example(), Standing::Member).is_err());
        assert!(supersedes(&other, &example(), Standing::Blank).unwrap());
    }
}
