//! The commands that lead from a profile to a release.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};
use kiln_plumbing::file;
use serde_json::json;

use super::{Repo, print_json};
use crate::{
    bake,
    cache::Cache,
    cluster,
    document::Document,
    lock::{Lock, Update},
    media::Format,
    profile::{self, Profile},
    progress,
    schema::Kind,
    secure_boot,
    source::{Settings, Sources},
};

const STARTER_PROFILE: &str = r#"# One kind of image. Bake it with `kiln build node.toml`.
name = "node"
version = "1.0.0"
extends = "default"
layers = []            # built-in names, or paths such as "./layers/site"

[params.kubernetes]
version = "1.34.3"
"#;

const STARTER_IGNORE: &str = "/images/\n/secrets/\n/.kiln/\n";

#[derive(Subcommand)]
pub enum Command {
    /// Write a starter node.toml and cluster.toml
    New { dir: PathBuf },
    /// Check a profile, layer or cluster file, with no network, image or secrets
    Check {
        file: String,
        /// Print it in normal form
        #[arg(long)]
        json: bool,
    },
    /// Pin every input of a profile by digest
    Lock {
        /// A path, or a built-in name
        profile: String,
        /// Move these packages to their newest version, or all if none is named
        #[arg(long, value_name = "PACKAGE", num_args = 0..)]
        update: Option<Vec<String>>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Bake a release, and lock first if there is no lock
    Build {
        /// A path, or a built-in name
        profile: String,
        /// The boot media to make
        #[arg(long, value_delimiter = ',', default_value = "raw", ignore_case = true)]
        format: Vec<Format>,
        /// Instead of the profile's version
        #[arg(long)]
        version: Option<String>,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        settings: Settings,
    },
}

impl Command {
    pub fn run(self, repo: &Repo) -> Result<()> {
        match self {
            Self::New { dir } => new(&dir),
            Self::Check { file, json } => {
                let (summary, normal_form) = check(&file)?;
                if json { print_json(&normal_form) } else { super::print(format_args!("{file}: {summary}")) }
            }
            Self::Lock { profile, update, settings } => lock(&Profile::load(&profile)?, update, settings),
            Self::Build { profile, format, version, json, settings } => {
                let mut profile = Profile::load(&profile)?;
                profile.version = version.unwrap_or(profile.version);
                profile::check_version(&profile.version)?;
                build(&profile, &format, json, repo, settings)
            }
        }
    }
}

fn new(dir: &Path) -> Result<()> {
    let files = [("node.toml", Kind::Profile, STARTER_PROFILE), ("cluster.toml", Kind::Cluster, cluster::STARTER)];
    for path in files.map(|(name, ..)| dir.join(name)) {
        ensure!(!path.exists(), "{} is there already, and was left alone\nhint: name another folder", path.display());
    }
    for kind in Kind::value_variants() {
        file::write(dir.join(kind.path()), 0o644, serde_json::to_vec_pretty(&kind.schema())?)?;
    }
    for (name, kind, text) in files {
        file::write(dir.join(name), 0o644, format!("#:schema {}\n{text}", kind.path()))?;
    }
    if !dir.join(".gitignore").exists() {
        file::write(dir.join(".gitignore"), 0o644, STARTER_IGNORE)?;
    }
    progress::say(format_args!(
        "Wrote node.toml and cluster.toml in {}\nThere, run `kiln build node.toml` and `kiln up`.",
        dir.display()
    ));
    Ok(())
}

/// A summary of `file`, and its normal form.
fn check(file: &str) -> Result<(String, serde_json::Value)> {
    let path = Path::new(file);
    let folder = path.parent().unwrap_or(path);
    if path.ends_with("layer.toml") || path.join("layer.toml").exists() {
        let layers = profile::load_layer(if path.is_dir() { path } else { folder })?;
        bake::check(&layers)?;
        let layer = &layers[layers.len() - 1];
        return Ok((format!("the layer {} {} is fine", layer.name, layer.keys.version), json!(layer.keys)));
    }
    if let Some(document) = path.is_file().then(|| Document::read(path)).transpose()?
        && cluster::is_cluster_file(&document)
    {
        let cluster = cluster::check(&document, folder)?;
        return Ok((format!("the {} is fine", cluster.summary()), json!(cluster)));
    }
    let profile = Profile::load(file)?;
    bake::check(&profile.layers)?;
    profile.repositories()?;
    profile.secure_boot.as_ref().map(secure_boot::Settings::pins).transpose()?;
    if let Some(Err(misfit)) = Lock::read(&profile)?.map(|lock| lock.ensure_fits(&profile)) {
        progress::warn(misfit);
    }
    let summary =
        format!("the profile {}:{} is fine, with {} layers", profile.name, profile.version, profile.layers.len());
    Ok((summary, profile.normal_form()))
}

fn lock(profile: &Profile, update: Option<Vec<String>>, settings: Settings) -> Result<()> {
    let update = match update {
        None => Update::Nothing,
        Some(names) if names.is_empty() => Update::Everything,
        Some(names) => Update::Named(names),
    };
    let (old, new) = bake::lock(profile, &Sources::new(Cache::open()?, settings), &update)?;
    if old != Lock::default() {
        new.changes_since(&old).iter().for_each(progress::say);
    }
    let outcome = if old == new { "is up to date" } else { "was written" };
    progress::say(format_args!("{} {outcome}, with {} packages", profile.lock_path.display(), new.packages.len()));
    Ok(())
}

fn build(profile: &Profile, formats: &[Format], json: bool, repo: &Repo, settings: Settings) -> Result<()> {
    let repository = repo.open()?;
    let release = bake::build(profile, &Sources::new(Cache::open()?, settings), &repository, formats)?;
    let artifacts: BTreeMap<String, PathBuf> =
        formats.iter().map(|format| (format.to_string(), repository.medium(&release, format))).collect();
    if json {
        let manifest = &release.manifest;
        return print_json(&json!({
            "name": manifest.name,
            "version": manifest.version,
            "digest": release.digest,
            "layers": manifest.layers,
            "artifacts": artifacts,
        }));
    }
    super::print(format_args!("{} {}", release.label(), release.digest))?;
    artifacts.values().try_for_each(|path| super::print(path.display()))
}
