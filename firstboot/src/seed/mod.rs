//! What NoCloud and a config drive hand a machine: our metadata as the user data, and the site's own files beside it.

mod keys;
mod netplan;
mod ports;
mod subnets;

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::{file, yaml};
use kiln_spec::{
    hardware::Card,
    metadata::{Metadata, SiteNetwork, nocloud},
};
use rustix::mount::{MountFlags, UnmountFlags};
use serde_json::Value;

use self::keys::{Ignored, Keys};
use crate::{
    fetch::{self, Fetcher},
    hardware::attribute,
};

/// Of a NoCloud volume, and of a config drive. Either is read in either case.
pub const LABELS: [&str; 2] = [nocloud::LABEL, "config-2"];

/// The name of each file in NoCloud, and on a config drive.
const USER_DATA: [&str; 2] = [nocloud::USER_DATA, "openstack/latest/user_data"];
const META_DATA: [&str; 2] = [nocloud::META_DATA, "openstack/latest/meta_data.json"];
const NETWORK: [&str; 2] = ["network-config", "openstack/latest/network_data.json"];
const VENDOR_DATA: [&str; 2] = ["vendor-data", "openstack/latest/vendor_data.json"];
const FILES: [[&str; 2]; 4] = [USER_DATA, META_DATA, NETWORK, VENDOR_DATA];

/// They say which instance this is, and ask for nothing.
const LABELLING: [&str; 7] =
    ["instance-id", "uuid", "name", "launch_index", "availability_zone", "project_id", "random_seed"];

/// Each file's name, and its contents.
pub struct Seed(pub Vec<(&'static str, Vec<u8>)>);

impl Seed {
    pub fn of_user_data(bytes: Vec<u8>) -> Self {
        Self(vec![(nocloud::USER_DATA, bytes)])
    }

    pub fn from_folder(folder: &Path) -> Result<Self> {
        let read = |name: &str| folder.join(name).exists().then(|| fetch::read_small(file::open(folder.join(name))?));
        Self::gather(FILES.as_flattened(), &|name| read(name).transpose())
    }

    pub fn from_volume(device: &Path) -> Result<Self> {
        let folder = Path::new("/run/kiln/volume");
        let flags = MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::SILENT;
        let mount = |kind| crate::boot::mount(device, folder, kind, flags, "");
        let mounted = mount("vfat").or_else(|_| mount("iso9660"));
        mounted.with_context(|| format!("{} is neither vfat nor ISO", device.display()))?;
        let seed = Self::from_folder(folder);
        rustix::mount::unmount(folder, UnmountFlags::DETACH)?;
        seed
    }

    pub fn from_url(fetcher: &Fetcher, url: &str) -> Result<Self> {
        let slash = if url.ends_with('/') || url.contains(['?', '%']) { "" } else { "/" };
        let place =
            |name: &str| if url.contains("%s") { url.replace("%s", name) } else { format!("{url}{slash}{name}") };
        let read = |name: &str| fetcher.get(&place(name), 0)?.map(fetch::read_small).transpose();
        Self::gather(&FILES.map(|[name, _]| name), &read).with_context(|| fetch::shown(url).to_owned())
    }

    fn gather(names: &[&'static str], read: &dyn Fn(&str) -> Result<Option<Vec<u8>>>) -> Result<Self> {
        let mut seed = Self(Vec::new());
        for &name in names {
            seed.0.extend(read(name).context(name)?.map(|bytes| (name, bytes)));
        }
        ensure!(seed.file(USER_DATA).is_some(), "there is no {}", nocloud::USER_DATA);
        Ok(seed)
    }

    fn file(&self, names: [&str; 2]) -> Option<&(&'static str, Vec<u8>)> {
        self.0.iter().find(|(name, _)| names.contains(name))
    }

    pub fn user_data(&self) -> &[u8] {
        self.file(USER_DATA).map_or(&[], |(_, bytes)| bytes)
    }

    /// A YAML or JSON file that says anything, with its name.
    fn document(&self, names: [&str; 2]) -> Result<Option<(&'static str, Value)>> {
        let Some((name, bytes)) = self.file(names) else { return Ok(None) };
        let text = nocloud::decode(bytes).with_context(|| format!("{name} is not text"))?;
        let is_blank = text.lines().all(|line| line.trim().is_empty() || line.starts_with('#'));
        let value = if is_blank { Value::Null } else { yaml::parse(&text).context(*name)? };
        Ok((!keys::is_empty(&value)).then_some((name, value)))
    }

    /// The metadata with the site's network, and the names of all in the seed that has no effect.
    pub fn read(&self, cards: &[Card]) -> Result<(Metadata, Vec<String>)> {
        let mut metadata = nocloud::parse(self.user_data()).context(nocloud::USER_DATA)?;
        let (node, ignored) = (&metadata.settings.node, Ignored::default());
        match self.document(META_DATA) {
            Ok(Some((name, value))) => {
                let mut keys = Keys::new(name, value, &ignored);
                keys.accept(&LABELLING);
                for key in ["local-hostname", "hostname"] {
                    keys.accept_if(key, |value| {
                        value.as_str().is_some_and(|it| it.eq_ignore_ascii_case(node.name.as_str()))
                    });
                }
            }
            Ok(None) => {}
            Err(_) => ignored.borrow_mut().push(format!("{}, which cannot be read", nocloud::META_DATA)),
        }
        if !matches!(self.document(VENDOR_DATA), Ok(None)) {
            ignored.borrow_mut().push(VENDOR_DATA[0].to_owned());
        }
        if node.network.is_open() {
            let read = |(name, value)| network(Keys::new(name, value, &ignored), cards, node.network.mac).context(name);
            metadata.site_network = self.document(NETWORK)?.map(read).transpose()?.flatten();
        } else if let Some((name, _)) = self.file(NETWORK) {
            ignored.borrow_mut().push(format!("{name}, since cluster.toml gives this node's network"));
        }
        Ok((metadata, ignored.into_inner()))
    }
}

fn network(mut top: Keys, cards: &[Card], main: Option<kiln_spec::net::Mac>) -> Result<Option<SiteNetwork>> {
    if let Some(inner) = top.table("network") {
        return network(inner, cards, main);
    }
    let site = match top.text(&["version"]).as_deref() {
        _ if top.accept_if("config", |value| value == "disabled") => return Ok(None),
        Some("1") => subnets::version_1(&mut top)?,
        Some("2") => netplan::read(&mut top)?,
        Some(other) => anyhow::bail!("it has version {other}, and Kiln reads 1 and 2"),
        None => subnets::openstack(&mut top)?,
    };
    site.resolve(cards, main, top.ignored).map(Some)
}

/// The NoCloud URL that the kernel's command line or the SMBIOS serial number names. Kiln knows none by itself.
pub fn named_url() -> Option<String> {
    let dmi = |name| attribute(Path::new("/sys/class/dmi/id").join(name));
    let url = url_in(&fs::read_to_string("/proc/cmdline").ok()?).or_else(|| url_in(&dmi("product_serial")))?;
    let url = url.replace("__dmi.system-uuid__", &dmi("product_uuid"));
    Some(url.replace("__dmi.system-serial-number__", &dmi("product_serial")))
}

fn url_in(text: &str) -> Option<String> {
    let mut words = text.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
    let mut options = words.rfind(|word| word.starts_with("ds=nocloud"))?.split(';');
    options.find_map(|option| option.strip_prefix("s=").or(option.strip_prefix("seedfrom="))).map(str::to_owned)
}

#[cfg(test)]
mod tests;
