//! Where the installer gets the release and the metadata: an ISO, a folder on a web server, or `kiln serve`.

use std::{
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kiln_plumbing::file;
use kiln_spec::{
    digest::Digest,
    hardware::{Disk, Marks},
    install::{self, Ask, Call, Order, Plan},
    release::{Blob, Manifest},
};
use rustix::mount::{MountFlags, UnmountFlags};

use super::link::{self, Lease};
use crate::{
    boot,
    fetch::{self, Fetcher},
    hardware::{
        self,
        disks::{self, read_at},
    },
    seed::{self, Seed},
};

const ISO: &str = "/iso";

/// The blobs of a release.
pub enum Files {
    Iso,
    Web { url: String, fetcher: Fetcher },
}

impl Files {
    fn open(&self, name: &str, size: u64) -> Result<Box<dyn Read>> {
        Ok(match self {
            Self::Iso => Box::new(file::open(Path::new(ISO).join(name))?),
            Self::Web { url, fetcher } => {
                let url = format!("{}/{name}", url.trim_end_matches('/'));
                Box::new(fetcher.get(&url, size)?.with_context(|| format!("there is no {}", fetch::shown(&url)))?)
            }
        })
    }

    pub fn web(url: &str) -> Self {
        Self::Web { url: url.to_owned(), fetcher: Fetcher::new(&[]) }
    }

    /// The release must be the one that this installer was built, and maybe signed, for.
    pub fn manifest(&self, root_hash: Option<Digest>) -> Result<Manifest> {
        let manifest: Manifest = serde_json::from_slice(&fetch::read_small(self.open(install::MANIFEST, 0)?)?)?;
        let is_own = root_hash.is_none_or(|hash| hash == manifest.root_hash);
        ensure!(is_own, "{} is of another release than this installer", install::MANIFEST);
        Ok(manifest)
    }

    /// Unchecked.
    pub fn copy(&self, blob: Blob, to: &mut dyn Write) -> Result<()> {
        let from = self.open(&install::file_name(blob), blob.size)?.take(blob.size);
        io::copy(&mut io::BufReader::with_capacity(1 << 18, from), to)?;
        Ok(())
    }

    pub fn read(&self, blob: Blob) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(blob, &mut bytes)?;
        ensure!(Digest::of(&bytes) == blob.digest, "{} is damaged", install::file_name(blob));
        Ok(bytes)
    }
}

/// The label in the header of an ISO or a FAT volume.
fn label(sysfs: &Path) -> Option<String> {
    let head = read_at(&file::open(disks::node(sysfs)).ok()?, 0, 34 << 10).ok()?;
    let places = [(32_769, "CD001", 32_808..32_840), (82, "FAT32", 71..82), (54, "FAT1", 43..54)];
    let (.., place) = places.into_iter().find(|(offset, magic, _)| head[*offset..].starts_with(magic.as_bytes()))?;
    Some(String::from_utf8_lossy(&head[place]).trim_end_matches([' ', '\0']).to_owned())
}

/// Mounts the ISO of the release with `root_hash`, and returns its folder in `/sys/block`.
pub fn mount_iso(root_hash: Digest) -> Result<PathBuf> {
    let wanted = install::label(root_hash);
    let mut found: Vec<_> = disks::devices().into_iter().filter(|it| label(it).as_ref() == Some(&wanted)).collect();
    ensure!(found.len() < 2, "{} drives hold an ISO of this release\nhint: leave only one in the machine", found.len());
    let hint = "hint: write the ISO to the stick as it is, byte for byte";
    let device = found.pop().with_context(|| format!("no drive holds the ISO {wanted}\n{hint}"))?;
    rustix::mount::unmount(ISO, UnmountFlags::DETACH).ok();
    boot::mount(disks::node(&device), Path::new(ISO), "iso9660", MountFlags::RDONLY, "")?;
    Ok(device)
}

/// This machine's metadata, if the ISO holds any.
pub fn seed_on_iso(marks: &Marks) -> Result<Option<Seed>> {
    let path = Path::new(ISO).join(install::SEEDS);
    let read = || pick(serde_json::from_slice(&file::read(&path)?).ok().context("the ISO is damaged")?, marks);
    path.exists().then(read).transpose()
}

fn pick(mut seeds: Vec<install::Seed>, marks: &Marks) -> Result<Seed> {
    seeds.retain(|seed| seed.marks == Marks::default() || seed.marks.meets(marks));
    let hint = "hint: give its node one of these in cluster.toml, and run `kiln seed --iso` again";
    ensure!(seeds.len() < 2, "{} of the ISO's nodes fit this machine, which has {marks}", seeds.len());
    let seed =
        seeds.pop().with_context(|| format!("none of the ISO's nodes is this machine, which has {marks}\n{hint}"))?;
    Ok(Seed::of_user_data(seed.user_data.0.into()))
}

/// A NoCloud volume or a config drive, with the folder in sysfs of the disk that it is on.
pub fn seed_on_volume() -> Result<Option<(Seed, PathBuf)>> {
    let is_seed = |label: String| seed::LABELS.iter().any(|known| known.eq_ignore_ascii_case(&label));
    let mut volumes = fs::read_dir("/sys/class/block")?.flatten().filter_map(|entry| entry.path().canonicalize().ok());
    let Some(volume) = volumes.find(|volume| label(volume).is_some_and(is_seed)) else { return Ok(None) };
    let disk = volume.parent().filter(|_| volume.join("partition").exists()).unwrap_or(&volume).to_owned();
    Ok(Some((Seed::from_volume(&disks::node(volume))?, disk)))
}

/// `kiln serve`.
pub struct Server {
    url: String,
    fetcher: Fetcher,
}

impl Server {
    pub fn of(order: &Order) -> Option<Self> {
        let Order::Server { url, ca } = order else { return None };
        Some(Self { url: url.clone(), fetcher: Fetcher::new(ca.as_bytes()) })
    }

    /// `None` while the operator has not consented.
    pub fn ask(&self, ask: Ask) -> Result<Option<Vec<u8>>> {
        match self.fetcher.post(&self.url, &serde_json::to_vec(&Call { marks: hardware::marks()?, ask })?)? {
            (200, reply) => Ok(Some(reply)),
            (install::AWAITING_CONSENT, _) => Ok(None),
            (_, reason) => bail!("`kiln serve` refuses: {}", String::from_utf8_lossy(&reason)),
        }
    }

    pub fn plan(&self, disks: &[Disk]) -> Result<(Lease, Plan)> {
        link::connect(|| {
            let reply = self.ask(Ask::Plan { cards: hardware::cards()?, disks: disks.to_vec() })?;
            Ok(serde_json::from_slice(&reply.unwrap_or_default())?)
        })
    }

    pub fn metadata(&self, ticket: Digest, mut waiting: impl FnMut() -> Result<()>) -> Result<Seed> {
        loop {
            if let Some(user_data) = self.ask(Ask::Metadata { ticket })? {
                return Ok(Seed::of_user_data(user_data));
            }
            waiting()?;
            thread::sleep(Duration::from_secs(2));
        }
    }
}

#[cfg(test)]
mod tests {
    use kiln_spec::{net::Mac, text::Secret};

    use super::*;

    #[test]
    fn a_machine_takes_the_one_seed_that_names_it() {
        let (none, text) = (Marks::default, |text: &str| Some(text.to_owned()));
        let by_mac = Marks { macs: vec![Mac([2; 6])], ..none() };
        let listed = [by_mac, Marks { serial: text("ab12"), ..none() }, Marks { uuid: text("1-2"), ..none() }];
        let picked = |machine: Marks| {
            let seed = |(marks, index): (&Marks, u8)| install::Seed {
                marks: marks.clone(),
                user_data: Secret(index.to_string()),
            };
            pick(listed.iter().zip(0..).map(seed).collect(), &machine).ok().map(|seed| seed.user_data()[0])
        };
        assert_eq!(picked(Marks { macs: vec![Mac([4; 6]), Mac([2; 6])], ..none() }), Some(b'0'));
        assert_eq!(picked(Marks { serial: text("AB12"), uuid: text("3-4"), ..none() }), Some(b'1'));
        assert_eq!(picked(Marks { uuid: text("1-2"), ..none() }), Some(b'2'));
        assert_eq!(picked(Marks { serial: text("AB12"), uuid: text("1-2"), ..none() }), None);
        assert_eq!(picked(none()), None);
    }
}
