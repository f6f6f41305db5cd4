//! The commands that work on a repository of releases.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::Subcommand;
use indicatif::HumanBytes;
use serde_json::json;

use super::{
    Repo,
    inspect::{Inspect, size, with_digest},
    output::Yes,
    print, print_json, print_table,
};
use crate::{
    cache::Cache,
    media::{self, Format},
    progress,
    release::{Reference, Release, Repository, channel, diff::Diff},
    sandbox,
};

/// For how long a result that no build used stays in the cache.
const CACHE_AGE: Duration = Duration::from_hours(14 * 24);

#[derive(Subcommand)]
pub enum Command {
    /// List the releases in the repository
    List {
        /// Print them as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what a release is made of
    Inspect(Inspect),
    /// Show how two releases differ, and what an upgrade from the first to the second moves
    Diff {
        from: String,
        to: String,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Make boot media from a release
    Export {
        /// NAME:VERSION, NAME:CHANNEL or NAME@sha256:DIGEST
        image: String,
        /// The kind of medium
        #[arg(long, default_value = "raw", ignore_case = true)]
        format: Format,
        /// The file to write [default: one in the repository]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        web: media::Web,
    },
    /// Delete blobs that no release needs, and cached results that no build used for two weeks
    Gc {
        /// Delete this release too
        #[arg(long, value_name = "IMAGE")]
        remove: Vec<Reference>,
        /// Delete all cached results, but not the downloads
        #[arg(long)]
        cache: bool,
        /// Delete the cached downloads, also those that mirrors have dropped since
        #[arg(long)]
        downloads: bool,
        #[command(flatten)]
        yes: Yes,
    },
}

impl Command {
    pub fn run(self, repo: &Repo) -> Result<()> {
        match self {
            Self::List { json } => list(&repo.open()?, json),
            Self::Inspect(inspect) => inspect.run(&repo.open()?),
            Self::Diff { from, to, json } => {
                let diff = Diff::between(&repo.open()?.find(&from)?, &repo.open()?.find(&to)?)?;
                if json { print_json(&diff) } else { print(diff) }
            }
            Self::Export { image, format, output, web } => {
                let repository = repo.open()?;
                let _alone = output.is_none().then(|| repository.lock()).transpose()?;
                let release = repository.find(&image)?;
                let path = output.unwrap_or_else(|| repository.medium(&release, format));
                progress::step(format_args!("Writing {format}"), || media::export_for(&release, format, &web, &path))?;
                print(path.display())
            }
            Self::Gc { remove, cache: all_results, downloads, yes } => {
                let lost =
                    remove.iter().map(ToString::to_string).chain(downloads.then(|| "all cached downloads".into()));
                let lost = lost.collect::<Vec<_>>().join(", ");
                if !lost.is_empty() {
                    yes.consent().obtain(&format!("This deletes {lost}. Go on?"))?;
                }
                let in_repository = repo.open()?.collect_garbage(&remove)?;
                let cache = Cache::open()?;
                let in_cache =
                    cache.collect_garbage(if all_results { Duration::ZERO } else { CACHE_AGE }, downloads)?;
                sandbox::tidy(&cache)?;
                progress::say(format_args!(
                    "Freed {} in the repository and {} in the cache",
                    HumanBytes(in_repository),
                    HumanBytes(in_cache)
                ));
                Ok(())
            }
        }
    }
}

fn list(repository: &Repository, json: bool) -> Result<()> {
    let (releases, mut held) = (repository.list()?, Vec::new());
    for image in repository.images()? {
        if let Some(channel) = image.channel() {
            held.push((channel::current(&*repository.shelf(image.name()), &channel)?, channel.to_string()));
        }
    }
    let channels = |release: &Release| -> Vec<&str> {
        held.iter().filter(|(digest, _)| *digest == Some(release.digest)).map(|(_, name)| name.as_str()).collect()
    };
    if json {
        let entry = |release| {
            let mut entry = with_digest(release);
            entry["channels"] = json!(channels(release));
            entry
        };
        return print_json(&releases.iter().map(entry).collect::<Vec<_>>());
    }
    let rows = releases.iter().map(|release| {
        let kubernetes = release.manifest.contents.kubernetes.clone().unwrap_or_default();
        let size = HumanBytes(size(&release.manifest)).to_string();
        [release.label(), kubernetes, size, release.digest.to_string(), channels(release).join(", ")]
    });
    print_table(["IMAGE", "KUBERNETES", "SIZE", "DIGEST", "CHANNELS"], rows)
}
