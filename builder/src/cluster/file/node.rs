//! The keys of a node, which `[defaults]` and groups have too.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use kiln_spec::{
    metadata::{NodePath, Overrides, SshKey},
    name::{DnsName, LabelKey, LabelValue, NodeName, Role, Taint, TaintEffect},
    net::{Address, Host, Mac},
};

use super::{
    File, Given, HOOKS, Node, Proxy,
    addresses::{address, ip},
    machine::Machine,
    overrides,
    table::{At, Faults, Item, Table, values},
};
use crate::{document::Document, given::Source, release::Reference};

/// A key that a node must have. One that is there and wrong is not reported as missing too.
#[derive(Clone, Default)]
enum Needed<T> {
    #[default]
    Absent,
    Given(Option<At<T>>),
}

impl<T: Clone> Needed<T> {
    fn read(item: Option<Item>, parse: impl FnOnce(&str) -> Result<T>) -> Self {
        item.map_or(Self::Absent, |item| Self::Given(item.parse_with(parse)))
    }

    fn or(self, other: &Self) -> Self {
        if self.is_absent() { other.clone() } else { self }
    }

    fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    fn get(&self) -> Option<&At<T>> {
        if let Self::Given(value) = self { value.as_ref() } else { None }
    }
}

/// One table of node keys, or several merged.
#[derive(Clone, Default)]
pub struct Entry {
    name: Needed<NodeName>,
    role: Needed<Role>,
    image: Needed<String>,
    pub group: Option<At<String>>,
    pub mac: Option<At<Mac>>,
    /// `None`: DHCP.
    pub addresses: Option<Vec<At<Address>>>,
    pub gateways: Option<Vec<At<IpAddr>>>,
    /// The gateways come from `[defaults]` or a group.
    shares_gateways: bool,
    pub dns_name: Option<At<DnsName>>,
    pub machine: Machine,
    pub dns: Option<Vec<At<IpAddr>>>,
    dns_search: Option<Vec<DnsName>>,
    pub time_servers: Option<Vec<At<Host>>>,
    ssh_keys: Option<Arc<[SshKey]>>,
    hosts: BTreeMap<IpAddr, Arc<[DnsName]>>,
    proxy: Option<Arc<Proxy>>,
    files: BTreeMap<NodePath, Arc<File>>,
    hooks: BTreeMap<&'static str, Vec<PathBuf>>,
    labels: BTreeMap<LabelKey, LabelValue>,
    annotations: BTreeMap<LabelKey, Arc<str>>,
    taints: Option<BTreeMap<(LabelKey, TaintEffect), Taint>>,
    kubelet: Overrides,
}

impl Entry {
    #[expect(clippy::option_option, reason = "absent, wrong or right")]
    pub fn with_image(image: Option<Option<At<String>>>) -> Self {
        Self { image: image.map_or(Needed::Absent, Needed::Given), ..Self::default() }
    }

    pub fn read(mut table: Table, folder: &Path) -> Self {
        Self {
            name: Needed::read(table.get("name"), str::parse),
            role: Needed::read(table.get("role"), str::parse),
            image: Needed::read(table.get("image"), image),
            group: table.get("group").and_then(|item| item.parse_with(group_name)),
            mac: table.parse("mac"),
            addresses: table.get("address").filter(|item| !item.is_empty_list()).map(|item| item.all_words(address)),
            gateways: table.get("gateway").map(|item| item.words(ip)),
            shares_gateways: false,
            dns_name: table.parse("dns_name"),
            machine: Machine::read(&mut table),
            dns: table.get("dns").map(|item| item.words(ip)),
            dns_search: table.get("dns_search").map(|item| values(item.words(str::parse))),
            time_servers: table.get("time_servers").map(|item| item.words(str::parse)),
            ssh_keys: table
                .get("ssh_keys")
                .map(|item| item.list().into_iter().flat_map(|key| ssh_keys(key, folder)).collect()),
            hosts: map(table.get("hosts"), ip, |names| Some(values(names.words(str::parse)).into())),
            proxy: table.get("proxy").and_then(Item::table).map(|table| Arc::new(proxy(table))),
            files: map(table.get("files"), str::parse, |item| file(item.table()?).map(Arc::new)),
            hooks: table.get("hooks").and_then(Item::table).map_or_default(|table| hooks(table, folder)),
            labels: map(table.get("labels"), str::parse, |value| Some(value.parse()?.value)),
            annotations: map(table.get("annotations"), str::parse, |value| value.text().map(Arc::from)),
            taints: table.get("taints").map(taints),
            kubelet: table.get("kubelet").and_then(Item::table).map_or_default(overrides::kubelet),
        }
    }

    /// Tables and taints merge by key, unless `taints` is empty. Any other value replaces the one in `shared`.
    pub fn over(self, shared: &Self) -> Self {
        fn merged<K: Ord + Clone, V: Clone>(own: BTreeMap<K, V>, shared: &BTreeMap<K, V>) -> BTreeMap<K, V> {
            let mut all = shared.clone();
            all.extend(own);
            all
        }
        Self {
            name: self.name.or(&shared.name),
            role: self.role.or(&shared.role),
            image: self.image.or(&shared.image),
            group: self.group.or_else(|| shared.group.clone()),
            mac: self.mac.or_else(|| shared.mac.clone()),
            addresses: self.addresses.or_else(|| shared.addresses.clone()),
            shares_gateways: self.gateways.is_none(),
            gateways: self.gateways.or_else(|| shared.gateways.clone()),
            dns_name: self.dns_name.or_else(|| shared.dns_name.clone()),
            machine: self.machine.over(&shared.machine),
            dns: self.dns.or_else(|| shared.dns.clone()),
            dns_search: self.dns_search.or_else(|| shared.dns_search.clone()),
            time_servers: self.time_servers.or_else(|| shared.time_servers.clone()),
            ssh_keys: self.ssh_keys.or_else(|| shared.ssh_keys.clone()),
            hosts: merged(self.hosts, &shared.hosts),
            proxy: self.proxy.or_else(|| shared.proxy.clone()),
            files: merged(self.files, &shared.files),
            hooks: merged(self.hooks, &shared.hooks),
            labels: merged(self.labels, &shared.labels),
            annotations: merged(self.annotations, &shared.annotations),
            taints: match (self.taints, &shared.taints) {
                (Some(own), Some(shared)) if !own.is_empty() => Some(merged(own, shared)),
                (own, shared) => own.or_else(|| shared.clone()),
            },
            kubelet: overrides::merged(self.kubelet, &shared.kubelet),
        }
    }

    /// Reports what the node at `at` lacks.
    pub fn complete(self, at: usize, faults: &Faults) -> At<Self> {
        let needed = [
            (self.name.is_absent(), "name", "\"cp-1\"`"),
            (self.role.is_absent(), "role", "\"control-plane\"` or `role = \"worker\"`"),
        ];
        for (_, key, example) in needed.iter().filter(|(absent, ..)| *absent) {
            faults.add(at, format_args!("{} has no `{key}`\nhint: add `{key} = {example}", self.title()));
        }
        if self.image.is_absent() {
            faults.add(0, "`image` is missing\nhint: add one such as `image = \"node:1.0.0\"`, above the first table");
        }
        At { at, value: self.with_own_gateways() }
    }

    /// A shared gateway is only for nodes with a fixed address of its family.
    pub fn with_own_gateways(mut self) -> Self {
        if let Some(gateways) = self.gateways.as_mut().filter(|_| self.shares_gateways) {
            let addresses = self.addresses.as_deref().unwrap_or_default();
            gateways.retain(|gateway| addresses.iter().any(|address| address.ip().is_ipv4() == gateway.is_ipv4()));
        }
        self
    }

    pub fn name(&self) -> Option<&At<NodeName>> {
        self.name.get()
    }

    pub fn role(&self) -> Option<Role> {
        self.role.get().map(|role| role.value)
    }

    /// What messages call it.
    pub fn title(&self) -> &str {
        self.name().map_or("a node", |name| name.value.as_str())
    }

    pub fn into_node(mut self) -> Option<Node> {
        self.addresses.iter_mut().for_each(|addresses| addresses.sort_by_key(|address| address.value));
        self.gateways.iter_mut().for_each(|gateways| gateways.sort_by_key(|gateway| gateway.value));
        Some(Node {
            name: self.name()?.value.clone(),
            role: self.role()?,
            image: self.image.get()?.value.clone(),
            mac: self.mac.map(|mac| mac.value),
            addresses: values(self.addresses.unwrap_or_default()),
            gateways: values(self.gateways.unwrap_or_default()),
            dns_name: self.dns_name.map(|name| name.value),
            group: self.group.map(|group| group.value),
            machine: self.machine,
            dns: values(self.dns.unwrap_or_default()),
            dns_search: self.dns_search.unwrap_or_default(),
            time_servers: self.time_servers.map(values),
            ssh_keys: self.ssh_keys.filter(|keys| !keys.is_empty()),
            hosts: self.hosts.into_iter().filter(|(_, names)| !names.is_empty()).collect(),
            proxy: self.proxy.filter(|proxy| proxy.http.is_some() || proxy.https.is_some()),
            files: self.files,
            hooks: self.hooks.into_iter().filter(|(_, scripts)| !scripts.is_empty()).collect(),
            labels: self.labels,
            annotations: self.annotations,
            taints: self.taints.unwrap_or_default().into_values().collect(),
            kubelet: self.kubelet,
        })
    }
}

fn map<'a, K: Ord + std::fmt::Display, V>(
    item: Option<Item<'a>>,
    key: impl Fn(&str) -> Result<K>,
    value: impl FnMut(Item<'a>) -> Option<V>,
) -> BTreeMap<K, V> {
    item.map_or_default(|item| item.map(key, value))
}

pub fn image(text: &str) -> Result<String> {
    Ok(text.parse::<Reference>()?.to_string())
}

pub fn group_name(text: &str) -> Result<String> {
    let plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    ensure!(plain, "`{text}` is not a group's name: write letters, digits, `-`, `_` and `.`");
    Ok(text.to_ascii_lowercase())
}

fn taints(item: Item) -> BTreeMap<(LabelKey, TaintEffect), Taint> {
    let (faults, mut taints) = (item.faults, BTreeMap::new());
    for At { at, value: taint } in item.words(str::parse::<Taint>) {
        if let Some(other) = taints.insert((taint.key.clone(), taint.effect), taint.clone()) {
            faults.add(at, format_args!("the taints `{other}` and `{taint}` differ only in value\nhint: keep one"));
        }
    }
    taints
}

/// One key, or `{ file = … }` for all the keys in a file.
fn ssh_keys(item: Item, folder: &Path) -> Vec<SshKey> {
    if !item.is_table() {
        return values(item.parse());
    }
    let in_file = |path: &str| {
        let document = Document::read(&folder.join(relative_path(path)?))?;
        let lines = document.text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#'));
        let keys = lines.map(str::parse).collect::<Result<Vec<SshKey>>>().context(document.name.clone())?;
        ensure!(!keys.is_empty(), "{} holds no key", document.name);
        Ok(keys)
    };
    let keys = item.table().and_then(|mut table| table.require("file", "\"admin.pub\"")?.parse_with(in_file));
    keys.map_or_default(|keys| keys.value)
}

fn hooks(mut table: Table, folder: &Path) -> BTreeMap<&'static str, Vec<PathBuf>> {
    let script = |text: &str| {
        let path = relative_path(text)?;
        let full = folder.join(&path);
        ensure!(full.is_file(), "there is no file {}\nhint: a hook is the path of a script", full.display());
        Ok(path)
    };
    let scripts = |item: Item| values(item.list().iter().filter_map(|item| item.parse_with(script)));
    HOOKS.iter().filter_map(|(key, _)| Some((*key, scripts(table.get(key)?)))).collect()
}

fn relative_path(text: &str) -> Result<PathBuf> {
    ensure!(!text.is_empty(), "the path is empty");
    ensure!(!text.starts_with('~'), "`~` is not expanded: write the whole path, or one from this file's folder");
    ensure!(!text.contains('\\'), "write `/` between folders, not `\\`");
    Ok(Path::new(text).components().filter(|part| *part != std::path::Component::CurDir).collect())
}

fn file(mut table: Table) -> Option<File> {
    let mode = table.get("mode").and_then(|item| {
        let mode = u32::from_str_radix(item.digits()?.trim().trim_start_matches("0o"), 8).ok();
        mode.filter(|&mode| mode <= 0o7777).or_else(|| item.fault("write it in octal, as in \"0644\""))
    });
    let source = source(&mut table)?;
    let default_mode = if matches!(source, Source::Content(_)) { 0o644 } else { 0o600 };
    Some(File { source, mode: mode.unwrap_or(default_mode) })
}

fn source(table: &mut Table) -> Option<Source> {
    let variable = |name: &str| {
        let plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        ensure!(plain, "write the name of an environment variable, without `$`");
        Ok(name.to_owned())
    };
    match [table.get("content"), table.get("file"), table.get("env")] {
        [Some(content), None, None] => Some(Source::Content(content.text()?.to_owned())),
        [None, Some(path), None] => Some(Source::File(path.parse_with(relative_path)?.value)),
        [None, None, Some(name)] => Some(Source::Env(name.parse_with(variable)?.value)),
        _ => {
            table.faults.add(table.at, "give exactly one of `content`, `file` and `env`");
            None
        }
    }
}

fn proxy(mut table: Table) -> Proxy {
    let plain = |text: &str| {
        // The message must not repeat a password.
        if text.contains('@') {
            bail!(
                "a proxy's password is a secret\nhint: give the URL as `{{ env = \"NAME\" }}` or `{{ file = \"PATH\" }}`"
            );
        }
        proxy_url(text)
    };
    let mut url = |key| match table.get(key)? {
        item if item.is_table() => source(&mut item.table()?).map(Given::Secret),
        item => Some(Given::Plain(item.parse_with(plain)?.value)),
    };
    let (http, https) = (url("http"), url("https"));
    let bypassed = |text: &str| {
        let plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/*[]".contains(c));
        ensure!(plain, "`{text}` is not a host, a domain or a subnet");
        Ok(text.to_ascii_lowercase())
    };
    Proxy { http, https, no_proxy: table.get("no_proxy").map_or_default(|item| values(item.words(bypassed))) }
}

/// The error does not repeat `text`, which may hold a password.
pub fn proxy_url(text: &str) -> Result<String> {
    let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    let plain = !rest.is_empty() && rest.chars().all(|c| c.is_ascii_graphic());
    ensure!(
        plain && ["http", "https", "socks5", "socks5h"].contains(&&*scheme),
        "a proxy is a URL without spaces, such as http://proxy.example.org:3128"
    );
    Ok(format!("{scheme}://{rest}"))
}
