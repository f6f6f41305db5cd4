//! The keys of a node that describe its machine: what names it, its disks, and its network beyond one card.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use kiln_spec::{
    metadata::{Bond, Network, Route},
    net::{Address, Mac, Subnet},
    storage::{DataDisk, MountPoint, Rule, Size, Storage},
};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    addresses::{address, ip},
    one_or_list,
    table::{At, Item, Table, values},
};

/// They merge like any other value: each replaces the shared one whole.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Machine {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    disk: Option<SystemDisk>,
    #[serde(skip_serializing_if = "Option::is_none")]
    slot_size: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data_disks: Option<Vec<Data>>,
    #[serde(flatten)]
    link: Link,
    #[serde(rename = "interface", skip_serializing_if = "Option::is_none")]
    interfaces: Option<Vec<Interface>>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct SystemDisk {
    #[serde(flatten)]
    rule: Rule,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    wipe: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct Data {
    #[serde(flatten)]
    rule: Rule,
    mount: MountPoint,
}

/// What the node's own interface and the further ones both take.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
struct Link {
    #[serde(skip_serializing_if = "Option::is_none")]
    bond: Option<Bond>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vlan: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routes: Option<Vec<Route>>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct Interface {
    #[serde(skip_serializing_if = "Option::is_none")]
    mac: Option<Mac>,
    #[serde(rename = "address", serialize_with = "one_or_list", skip_serializing_if = "Vec::is_empty")]
    addresses: Vec<Address>,
    #[serde(flatten)]
    link: Link,
}

impl Machine {
    pub fn read(table: &mut Table) -> Self {
        Self {
            serial: text(table, "serial", one_line),
            uuid: text(table, "uuid", uuid),
            disk: table.get("disk").and_then(Item::table).map(system_disk),
            slot_size: text(table, "slot_size", str::parse),
            data_disks: table.get("data_disks").map(data_disks),
            link: Link::read(table),
            interfaces: table.get("interface").map(|item| tables(item, |table| Some(interface(table)))),
        }
    }

    pub fn over(self, shared: &Self) -> Self {
        let (own, shared) = (self, shared.clone());
        Self {
            serial: own.serial.or(shared.serial),
            uuid: own.uuid.or(shared.uuid),
            disk: own.disk.or(shared.disk),
            slot_size: own.slot_size.or(shared.slot_size),
            data_disks: own.data_disks.or(shared.data_disks),
            link: Link {
                bond: own.link.bond.or(shared.link.bond),
                vlan: own.link.vlan.or(shared.link.vlan),
                mtu: own.link.mtu.or(shared.link.mtu),
                routes: own.link.routes.or(shared.link.routes),
            },
            interfaces: own.interfaces.or(shared.interfaces),
        }
    }

    pub fn storage(&self) -> Storage {
        let (disk, wipe) = self.disk.clone().map_or_default(|disk| (disk.rule, disk.wipe));
        let data =
            self.data_disks.iter().flatten().map(|it| DataDisk { disk: it.rule.clone(), mount: it.mount.clone() });
        Storage { disk, wipe, slot_size: self.slot_size, data: data.collect() }
    }

    /// With the node's keys for its own interface.
    pub fn network(&self, mac: Option<Mac>, addresses: Vec<Address>, gateways: Vec<IpAddr>) -> Network {
        let further = self.interfaces.iter().flatten().map(|it| it.link.network(it.mac, it.addresses.clone()));
        Network { gateways, interfaces: further.collect(), ..self.link.network(mac, addresses) }
    }
}

impl Link {
    fn read(table: &mut Table) -> Self {
        Self {
            bond: table.get("bond").and_then(Item::table).and_then(bond),
            vlan: number(table, "vlan"),
            mtu: number(table, "mtu"),
            routes: table.get("routes").map(|item| tables(item, route)),
        }
    }

    fn network(&self, mac: Option<Mac>, addresses: Vec<Address>) -> Network {
        let Self { bond, vlan, mtu, routes } = self.clone();
        Network { mac, bond, vlan, mtu, addresses, routes: routes.unwrap_or_default(), ..Network::default() }
    }
}

fn tables<T>(item: Item, read: impl Fn(Table) -> Option<T>) -> Vec<T> {
    item.list().into_iter().filter_map(Item::table).filter_map(read).collect()
}

fn text<T>(table: &mut Table, key: &'static str, parse: impl FnOnce(&str) -> Result<T>) -> Option<T> {
    Some(table.get(key)?.parse_with(parse)?.value)
}

fn number<T: std::str::FromStr>(table: &mut Table, key: &'static str) -> Option<T> {
    let item = table.get(key)?;
    item.digits()?.trim().parse().ok().or_else(|| item.fault("the number is out of range"))
}

fn one_line(text: &str) -> Result<String> {
    ensure!(!text.is_empty() && !text.contains(char::is_control), "write one line of text");
    Ok(text.to_owned())
}

fn uuid(text: &str) -> Result<String> {
    let parsed = uuid::Uuid::try_parse(text).ok().filter(|uuid| !uuid.is_nil() && !uuid.is_max());
    Ok(parsed.with_context(|| format!("`{text}` is not a machine's UUID"))?.to_string())
}

fn rule(table: &mut Table) -> Rule {
    let path = |text: &str| {
        let is_other_link = text.starts_with("/dev/disk/") && !text.starts_with("/dev/disk/by-path/");
        ensure!(!is_other_link, "only links in /dev/disk/by-path are known\nhint: give the disk's `serial` or `wwn`");
        one_line(text)
    };
    Rule {
        serial: text(table, "serial", one_line),
        wwn: text(table, "wwn", one_line),
        path: text(table, "path", path),
        model: text(table, "model", one_line),
        size: text(table, "size", str::parse),
    }
}

/// Reports a table that names no disk.
fn require_rule(table: &Table, what: &str) {
    if !["serial", "wwn", "path", "model", "size"].iter().any(|key| table.has(key)) {
        table.faults.add(table.at, format_args!("{what} needs a `serial`, `wwn`, `path`, `model` or `size`"));
    }
}

fn system_disk(mut table: Table) -> SystemDisk {
    let wipe = table.get("wipe").and_then(|item| item.flag()).unwrap_or(false);
    if wipe {
        require_rule(&table, "`wipe = true`");
    }
    SystemDisk { rule: rule(&mut table), wipe }
}

fn data_disks(item: Item) -> Vec<Data> {
    let (faults, at) = (item.faults, item.at());
    let mut disks = tables(item, |mut table| {
        require_rule(&table, "a data disk");
        let rule = rule(&mut table);
        Some(Data { rule, mount: table.require("mount", "\"/var/lib/data\"")?.parse()?.value })
    });
    // A folder is mounted before those inside it.
    disks.sort_by(|a, b| a.mount.cmp(&b.mount));
    for pair in disks.windows(2).filter(|pair| pair[0].mount == pair[1].mount) {
        faults.add(at, format_args!("two data disks have the same `mount`, {}", pair[0].mount));
    }
    disks
}

fn bond(mut table: Table) -> Option<Bond> {
    let mode = table.require("mode", "\"lacp\"").and_then(|item| item.parse());
    let members = table.require("members", "[\"MAC\", \"MAC\"]")?;
    let is_listed = members.is_empty_list();
    let members = Some(values(members.all_words(str::parse))).filter(|members| is_listed || !members.is_empty())?;
    Some(Bond { mode: mode?.value, members })
}

fn route(mut table: Table) -> Option<Route> {
    let (via, metric) = (text(&mut table, "via", ip), number(&mut table, "metric"));
    let At::<Subnet> { value: to, .. } = table.require("to", "\"10.0.0.0/8\"")?.parse()?;
    Some(Route { to, via, metric })
}

fn interface(mut table: Table) -> Interface {
    Interface {
        mac: text(&mut table, "mac", str::parse),
        addresses: table.get("address").map_or_default(|item| values(item.words(address))),
        link: Link::read(&mut table),
    }
}
