//! The commands that move a release between environments.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use indicatif::HumanBytes;
use kiln_plumbing::file;
use kiln_spec::signature::PublicKey;
use time::format_description::well_known::Rfc3339;

use super::{Repo, print, print_json, print_table};
use crate::{
    cluster::operator_name,
    media, progress,
    release::{
        Channel, Located, Place, Reference, Repository, Shelf,
        channel::{self, Author, Move, Target},
        keys::{self, SigningKey},
        policy::Policy,
        signatures::{self, Signatures},
        transfer::{self, Direction},
    },
    secure_boot,
};

#[derive(Subcommand)]
pub enum Command {
    /// Make a key that signs releases: NAME.key, which is secret, and NAME.pub
    Keygen {
        /// The path of both files, without their ending
        #[arg(default_value = "release")]
        name: PathBuf,
        /// Make the site's Secure Boot keys instead, in this folder
        #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = secure_boot::DEFAULT_FOLDER, conflicts_with = "name")]
        secure_boot: Option<PathBuf>,
    },
    /// Sign a release, which fixes its version to its bytes
    Sign {
        /// NAME:VERSION, NAME:CHANNEL or NAME@sha256:DIGEST, after HOST/PATH/ if it is in a registry
        image: Located,
        /// The private key: a file, or env://VARIABLE
        #[arg(long, default_value = "release.key")]
        key: String,
        #[command(flatten)]
        reach: Reach,
    },
    /// Check every blob of a release against its digest, and its signatures
    Verify {
        /// NAME:VERSION, NAME:CHANNEL or NAME@sha256:DIGEST, after HOST/PATH/ if it is in a registry
        image: Located,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        signers: Signers,
        #[command(flatten)]
        reach: Reach,
    },
    /// Copy a release, or a channel with its release, to a registry or a folder
    Push {
        image: Reference,
        /// HOST/PATH or ./FOLDER
        to: String,
        /// Put this program into the folder too
        #[arg(long)]
        with_kiln: bool,
        #[command(flatten)]
        transfer: Transfer,
    },
    /// Copy a release, or a channel with its release, from a registry or a folder
    Pull {
        /// HOST/PATH/IMAGE or ./FOLDER/IMAGE; or ./FOLDER, for all that it holds
        from: String,
        #[command(flatten)]
        transfer: Transfer,
    },
    /// Move a channel to a release that was verified
    Promote {
        /// NAME:VERSION, NAME:CHANNEL or NAME@sha256:DIGEST, after HOST/PATH/ if it is in a registry
        image: Located,
        #[arg(required_unless_present = "undo")]
        channel: Option<Channel>,
        /// Take back the last move of IMAGE, which is NAME:CHANNEL
        #[arg(long, conflicts_with_all = ["channel", "key"])]
        undo: bool,
        /// Sign the release too, with this private key: a file, or env://VARIABLE
        #[arg(long)]
        key: Option<String>,
        /// Why, for the history
        #[arg(long, default_value = "", hide_default_value = true)]
        note: String,
        #[command(flatten)]
        by: By,
        #[command(flatten)]
        reach: Reach,
    },
    /// Show who moved an image's channels, when, and from what
    History {
        /// NAME or NAME:CHANNEL, after HOST/PATH/ if it is in a registry
        image: Located<String>,
        /// Print the moves as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        reach: Reach,
    },
    /// Show or set the order of the channels, and the keys that each needs
    Policy {
        /// HOST/PATH/NAME, for that image in a registry [default: all images of the repository]
        image: Option<Located<String>>,
        /// Replace it with the one in this TOML file
        #[arg(long, value_name = "FILE")]
        set: Option<PathBuf>,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        reach: Reach,
    },
}

#[derive(Args)]
pub struct Reach {
    /// A registry's private CA, in PEM
    #[arg(long, value_name = "FILE", env = "KILN_REGISTRY_CA")]
    ca: Option<PathBuf>,
}

impl Reach {
    fn shelf(&self, place: Option<&Place>, name: &str, own: &Repository) -> Result<Box<dyn Shelf>> {
        place.map_or_else(|| Ok(own.shelf(name)), |place| place.shelf(name, self.ca.as_deref()))
    }

    fn shelf_of(&self, image: &Located, own: &Repository) -> Result<Box<dyn Shelf>> {
        self.shelf(image.place.as_ref(), image.what.name(), own)
    }
}

#[derive(Args)]
pub struct Signers {
    /// A public key that must have signed the release
    #[arg(long, value_name = "FILE")]
    key: Vec<PathBuf>,
}

impl Signers {
    fn read(&self) -> Result<Vec<PublicKey>> {
        self.key.iter().map(|path| keys::read_public(path)).collect()
    }
}

#[derive(Args)]
pub struct By {
    /// Who does this, for a channel's history [default: USER@HOST]
    #[arg(long, value_name = "NAME", env = "KILN_AUTHOR")]
    by: Option<String>,
}

impl By {
    fn name(&self) -> String {
        self.by.clone().filter(|name| !name.is_empty()).unwrap_or_else(operator_name)
    }
}

#[derive(Args)]
pub struct Transfer {
    /// Print what was copied as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    signers: Signers,
    #[command(flatten)]
    by: By,
    #[command(flatten)]
    reach: Reach,
}

impl Transfer {
    fn run(&self, direction: Direction, images: &[Reference], place: &Place, own: &Repository) -> Result<()> {
        let (keys, mut all) = (self.signers.read()?, Vec::new());
        for image in images {
            let (here, there) = (own.shelf(image.name()), self.reach.shelf(Some(place), image.name(), own)?);
            let (from, to) = if direction == Direction::Push { (here, there) } else { (there, here) };
            let copy = || transfer::copy((&*from, &*to), direction, image, &keys, &self.by.name());
            let copied = progress::step(format_args!("Copying {image} from {from} to {to}"), copy)?;
            progress::say(format_args!("Moved {} in {} blobs", HumanBytes(copied.bytes), copied.blobs));
            all.push(copied);
        }
        if self.json {
            return print_json(&all);
        }
        all.iter().try_for_each(|copied| print(format_args!("{} {}", copied.image, copied.digest)))
    }
}

impl Command {
    pub fn run(self, repo: &Repo) -> Result<()> {
        let own = &repo.open()?;
        match self {
            Self::Keygen { name, secure_boot } => {
                secure_boot.as_deref().map_or_else(|| keygen(&name), keygen_secure_boot)
            }
            Self::Sign { image, key, reach } => {
                let (key, shelf) = (key.parse::<SigningKey>()?, reach.shelf_of(&image, own)?);
                let (_alone, listed) = (shelf.lock()?, shelf.find(&image.what)?);
                signatures::sign(&*shelf, &listed, &key)?;
                print(format_args!(
                    "{} {} is signed by {}",
                    listed.manifest.label(),
                    listed.top.digest,
                    key.public.id()
                ))
            }
            Self::Verify { image, json, signers, reach } => {
                verify(&*reach.shelf_of(&image, own)?, &image, signers.read()?, own, json)
            }
            Self::Push { image, to, with_kiln, transfer } => {
                let to = to.strip_suffix(&format!("/{image}")).unwrap_or(&to).parse::<Place>()?.above(image.name());
                ensure!(!with_kiln || matches!(to, Place::Folder(_)), "`--with-kiln` is for a folder");
                transfer.run(Direction::Push, &[image], &to, own)?;
                match to {
                    Place::Folder(folder) if with_kiln => copy_program(folder.root()),
                    _ => Ok(()),
                }
            }
            Self::Pull { from, transfer } => {
                let (place, images) = wanted_from(&from)?;
                transfer.run(Direction::Pull, &images, &place, own)
            }
            Self::Promote { image, channel, key, note, by, reach, .. } => {
                let (shelf, author) = (reach.shelf_of(&image, own)?, Author { name: by.name(), note });
                promote(&*shelf, &image.what, channel, key.map(|key| key.parse()).transpose()?.as_ref(), &author)
            }
            Self::History { image: Located { place, what }, json, reach } => {
                let (name, channel) = what.split_once(':').map_or((&*what, None), |(name, it)| (name, Some(it)));
                let shelf = reach.shelf(place.as_ref(), &name.to_lowercase(), own)?;
                history(&*shelf, channel.map(str::parse).transpose()?.as_ref(), json)
            }
            Self::Policy { image, set, json, reach } => {
                let Located { place, what } = image.unwrap_or(Located { place: None, what: String::new() });
                let shelf = reach.shelf(place.as_ref(), &what.to_lowercase(), own)?;
                set.map_or(Ok(()), |path| Policy::from_file(&path)?.store(&*shelf))?;
                let policy = Policy::read(&*shelf)?;
                if json { print_json(&policy) } else { show_policy(&policy) }
            }
        }
    }
}

fn keygen_secure_boot(folder: &Path) -> Result<()> {
    secure_boot::generate(folder)?;
    let folder = folder.display();
    progress::say(format_args!(
        "Back up the .key files, and keep them secret. In a profile: secure_boot.keys = \"{folder}\""
    ));
    print(folder)
}

fn keygen(name: &Path) -> Result<()> {
    let [private, public] = keys::generate(name)?;
    let id = keys::read_public(&public)?.id();
    progress::say(format_args!("Wrote the key {id}. Keep {} secret, and out of git.", private.display()));
    print(public.display())
}

fn verify(shelf: &dyn Shelf, image: &Located, mut keys: Vec<PublicKey>, own: &Repository, json: bool) -> Result<()> {
    let listed = shelf.find(&image.what)?;
    let (label, digest) = (listed.manifest.label(), listed.top.digest);
    if let Some(channel) = image.what.channel() {
        keys.extend_from_slice(Policy::read(shelf)?.keys_of(&channel));
    }
    let signatures = Signatures::read(shelf, digest)?;
    signatures.require(&keys, &label)?;
    progress::step(format_args!("Checking {label}"), || {
        shelf.verify(&listed)?;
        match &image.place {
            None => media::boot::verify(&own.release(&listed)),
            Some(Place::Folder(folder)) => media::boot::verify(&folder.release(&listed)),
            Some(Place::Registry { .. }) => Ok(()),
        }
    })?;
    let (checked, named) = (keys.iter().map(PublicKey::id).collect::<Vec<_>>(), signatures.signers());
    if json {
        return print_json(
            &serde_json::json!({ "image": label, "digest": digest, "signed_by": checked, "signatures": named }),
        );
    }
    let signed = match (checked, named) {
        (checked, _) if !checked.is_empty() => format!("signed by {}", checked.join(", ")),
        (_, named) if named.is_empty() => "not signed".to_owned(),
        (_, named) => format!("has signatures ({}) that only `--key` can vouch for", named.join(", ")),
    };
    print(format_args!("{label} {digest} is whole, and {signed}"))
}

fn copy_program(folder: &Path) -> Result<()> {
    let mut program = fs::File::open(std::env::current_exe()?)?;
    file::write_with(folder.join("kiln"), 0o755, |copy| Ok(std::io::copy(&mut program, copy).map(drop)?))
}

fn wanted_from(source: &str) -> Result<(Place, Vec<Reference>)> {
    if Path::new(source).is_dir() {
        let folder = Repository::open(Path::new(source))?;
        let mut images = Vec::new();
        for image in folder.images()? {
            let held = image.channel().map(|channel| channel::current(&*folder.shelf(image.name()), &channel));
            images.extend((held.transpose()? != Some(None)).then_some(image));
        }
        ensure!(!images.is_empty(), "{source} holds no release");
        return Ok((Place::Folder(folder), images));
    }
    match source.parse()? {
        Located { place: Some(place), what } => Ok((place, vec![what])),
        Located { what, .. } => {
            bail!("`{what}` does not say where from\nhint: write HOST/PATH/{what} or ./FOLDER/{what}")
        }
    }
}

/// With no `channel`, it undoes.
fn promote(
    shelf: &dyn Shelf,
    image: &Reference,
    channel: Option<Channel>,
    key: Option<&SigningKey>,
    author: &Author,
) -> Result<()> {
    let (step, channel) = if let Some(channel) = channel {
        (channel::promote(shelf, image, &channel, key, author)?, channel)
    } else {
        let channel = image.channel().with_context(|| format!("`--undo` takes NAME:CHANNEL, and not {image}"))?;
        (Some(channel::undo(shelf, &channel, author)?), channel)
    };
    match step {
        Some(Move { from, to, .. }) => {
            print(format_args!("{}:{channel}: {} -> {}", shelf.name(), shown(from.as_ref()), shown(to.as_ref())))
        }
        None => print(format_args!("{}:{channel} is there already", shelf.name())),
    }
}

fn shown(target: Option<&Target>) -> String {
    target.map_or_else(|| "nothing".to_owned(), ToString::to_string)
}

fn history(shelf: &dyn Shelf, channel: Option<&Channel>, json: bool) -> Result<()> {
    let histories = channel::histories(shelf, channel)?;
    if json {
        return print_json(&histories);
    }
    let row = |channel: &Channel, step: &Move| {
        let note = if step.undo { format!("(undo) {}", step.note) } else { step.note.clone() };
        let (time, from, to) = (step.time.format(&Rfc3339).unwrap_or_default(), step.from.as_ref(), step.to.as_ref());
        [channel.to_string(), step.number.to_string(), time, step.by.clone(), shown(from), shown(to), note]
            .map(|cell| cell.replace(char::is_control, " "))
    };
    let rows = histories.iter().flat_map(|(channel, moves)| moves.iter().map(move |step| row(channel, step)));
    print_table(["CHANNEL", "MOVE", "WHEN", "WHO", "FROM", "TO", "NOTE"], rows)
}

fn show_policy(policy: &Policy) -> Result<()> {
    let channels = if policy.order.is_empty() { policy.keys.keys().collect() } else { Vec::from_iter(&policy.order) };
    let rows = channels.iter().enumerate().map(|(at, channel)| {
        let after = at.checked_sub(1).and_then(|before| policy.order.get(before));
        let keys: Vec<String> = policy.keys_of(channel).iter().map(PublicKey::id).collect();
        [channel.to_string(), after.map_or_default(ToString::to_string), keys.join(", ")]
    });
    print_table(["CHANNEL", "AFTER", "KEYS"], rows)
}
