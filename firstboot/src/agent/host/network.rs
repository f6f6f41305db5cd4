//! The node's address, through systemd-networkd.

use std::{
    fs,
    net::{IpAddr, UdpSocket},
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::{file, process::Run};
use kiln_spec::{
    hardware::Card,
    metadata::{ClusterSettings, Metadata, Network},
    net::Mac,
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    link::Link,
    names,
    networkd::{self, Plan},
    systemd::Service,
};
use crate::agent::{
    node::Node,
    progress::say,
    state::{put, remove_if_there},
    text::joined,
    threads::lock,
};

/// Changes whenever any of networkd's files does.
const STAMP: &str = "/run/kiln/network";

/// After this, the cards are looked at again: a slow driver may have brought another.
const ADDRESS_TIME: Duration = Duration::from_secs(20);

pub fn configure(node: &Node) -> Result<()> {
    names::set_hostname(node.name())?;
    let (network, extra) = in_effect(&node.metadata);
    let cards = node.platform.cards()?;
    if network.own_macs().is_empty() && cards.len() > 1 {
        // Only a card that is up shows whether it has a link.
        for card in &cards {
            Command::new("ip").args(["link", "set", "dev", &card.name, "up"]).run()?;
        }
    }
    let (cards, mac_key) = (choose_cards(network, &cards)?, node.platform.mac_key());
    install(&Plan { network, cluster: node.cluster(), cards: &cards, mac_key, extra: &extra }.files())?;
    let link = node.within(ADDRESS_TIME, || find_link(&describe()?, network, node.cluster()))?;
    let link = Link { made_for: Some(node.settings().network.clone()), ..link };
    names::write(node, &link)?;
    if link.addresses != node.link().addresses {
        say(format_args!("{} has the address {}", link.name, joined(&link.addresses, " and ")));
    }
    *lock(&node.link) = link;
    Ok(())
}

/// That of the settings, or the site's where they leave it open; with more lines for networkd.
pub fn in_effect(metadata: &Metadata) -> (&Network, Vec<String>) {
    let own = &metadata.settings.node.network;
    let Some(site) = metadata.site_network.as_ref().filter(|_| own.is_open()) else { return (own, Vec::new()) };
    (&site.network, vec![format!("DNS={}", joined(&site.dns, " ")), format!("Domains={}", joined(&site.search, " "))])
}

/// Gives every card a lease, for a node that has to fetch its metadata.
pub fn ask_dhcp() -> Result<()> {
    let text =
        "[Match]\nType=ether\nKind=!*\n\n[Network]\nDHCP=yes\n\n[DHCPv4]\nClientIdentifier=mac\nUseHostname=no\n";
    install(&[(format!("{}-search.network", networkd::PREFIX), text.into())])?;
    let links = links(&describe()?)?;
    let servers = links.iter().flat_map(|link| &link.dns).filter_map(Entry::ip);
    put("/etc/resolv.conf", 0o644, joined(servers.map(|ip| format!("nameserver {ip}\n")), "")).map(drop)
}

fn describe() -> Result<String> {
    Command::new("networkctl").args(["list", "--json=short"]).run()
}

pub fn is_local(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

pub fn choose_cards(network: &Network, cards: &[Card]) -> Result<Vec<Mac>> {
    ensure!(!cards.is_empty(), "this machine shows no network card\nhint: the image may lack its driver or firmware");
    let has = |mac: &Mac| cards.iter().any(|card| card.mac == *mac);
    // A bond is there to outlast a card. Further interfaces come up when their cards do.
    let own = network.own_macs();
    if !own.is_empty() {
        ensure!(
            own.iter().any(has),
            "no card has the MAC {}: this machine has {}",
            joined(&own, " or "),
            joined(cards, ", ")
        );
        return Ok(own);
    }
    let free: Vec<_> = cards.iter().filter(|card| !network.macs().contains(&card.mac)).collect();
    let first = free.iter().find(|card| card.has_link).or(free.first());
    let first = first.context("every card belongs to a further interface\nhint: give the node a `mac`")?;
    let is_plain_dhcp = network.addresses.is_empty()
        && network.all().all(|it| it.vlan.is_none() || it.mac.is_some() || it.bond.is_some());
    Ok(if is_plain_dhcp { free.iter().map(|card| card.mac).collect() } else { vec![first.mac] })
}

/// Leaves networkd running with just these files.
fn install(files: &[(String, String)]) -> Result<()> {
    let folder = Path::new(networkd::FOLDER);
    file::create_dirs(folder)?;
    let mut outdated = Vec::new();
    for path in fs::read_dir(folder)?.flatten().map(|entry| entry.path()) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_kept =
            files.iter().any(|(kept, text)| *kept == name && file::read_text(&path).is_ok_and(|it| it == *text));
        if let Some(rest) = name.strip_prefix(networkd::PREFIX).filter(|_| !is_kept) {
            outdated.extend(rest.strip_suffix(".netdev").map(|device| device.trim_start_matches('-').to_owned()));
            remove_if_there(&path)?;
        }
    }
    // networkd neither removes a bond or a VLAN, nor changes one. A VLAN may have gone with its bond.
    for device in outdated {
        Command::new("ip").args(["link", "delete", "dev", &device]).run().ok();
    }
    for (name, text) in files {
        put(folder.join(name), 0o644, text)?;
    }
    Service { unit: "systemd-networkd.service", files: vec![(STAMP, 0o600, format!("{files:?}"))] }.run_or_reload()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Described {
    interfaces: Vec<Described>,
    name: String,
    #[serde(rename = "MTU")]
    mtu: u32,
    network_file: String,
    addresses: Vec<Entry>,
    routes: Vec<Entry>,
    #[serde(rename = "DNS")]
    dns: Vec<Entry>,
    search_domains: Vec<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Entry {
    address: Vec<u8>,
    domain: String,
    scope_string: String,
    flags_string: String,
    config_source: String,
    config_state: String,
    destination_prefix_length: Option<u8>,
}

impl Entry {
    fn ip(&self) -> Option<IpAddr> {
        let v4 = <[u8; 4]>::try_from(&*self.address).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(&*self.address).map(IpAddr::from)).ok()
    }
}

fn links(json: &str) -> Result<Vec<Described>> {
    let described = serde_json::from_str(json).and_then(|all| Described::deserialize(without_nulls(all)));
    Ok(described.context("cannot read what networkctl says")?.interfaces)
}

/// networkd writes an empty text as null, such as the flags of a lease that runs out.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        Value::Object(keys) => {
            keys.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, without_nulls(it))).collect()
        }
        plain => plain,
    }
}

/// Picks the node's addresses from what `networkctl` describes.
fn find_link(json: &str, network: &Network, cluster: &ClusterSettings) -> Result<Link> {
    let mut links = links(json)?;
    links.retain(|link| Path::new(&link.network_file) == Path::new(networkd::FOLDER).join(networkd::MAIN));
    links.sort_by_key(|link| !link.routes.iter().any(|route| route.destination_prefix_length == Some(0)));
    let address = |link: &Described, v4: bool| {
        let fixed = network.addresses.iter().map(|address| address.ip()).find(|ip| ip.is_ipv4() == v4);
        let is_leased = |entry: &Entry| ["DHCPv4", "DHCPv6", "NDisc"].contains(&entry.config_source.as_str());
        let is_usable = |entry: &&Entry| {
            let is_ours = fixed.map_or_else(|| is_leased(entry), |fixed| entry.ip() == Some(fixed));
            let is_settled = entry.config_state.contains("configured") && !entry.flags_string.contains("tentative");
            is_ours && is_settled && entry.scope_string == "global"
        };
        link.addresses.iter().filter(is_usable).filter_map(Entry::ip).find(|ip| ip.is_ipv4() == v4)
    };
    let complete = |link: &Described| {
        Some(Link {
            name: link.name.clone(),
            mtu: link.mtu,
            addresses: cluster
                .pod_subnets
                .iter()
                .map(|subnet| address(link, subnet.is_ipv4()))
                .collect::<Option<_>>()?,
            dns: link.dns.iter().filter_map(Entry::ip).collect(),
            search: link.search_domains.iter().map(|entry| entry.domain.clone()).collect(),
            made_for: None,
        })
    };
    links.iter().find_map(complete).with_context(|| {
        let cause = if network.addresses.is_empty() { "no DHCP server has answered" } else { "it may have no link" };
        format!("the network card has no address yet: {cause}")
    })
}

#[cfg(test)]
mod tests {
    use kiln_spec::metadata::example;
    use serde_json::json;

    use super::*;

    fn card(last: u8, has_link: bool) -> Card {
        Card { name: format!("eth{last}"), mac: Mac([2, 0, 0, 0, 0, last]), has_link }
    }

    #[test]
    fn a_lease_without_flags_is_taken() {
        let link = r#"{"Interfaces": [{"NetworkFile": "/etc/systemd/network/10-kiln.network", "Addresses": [{
            "Address": [192, 0, 2, 11], "ScopeString": "global", "FlagsString": null,
            "ConfigSource": "DHCPv4", "ConfigState": "configured"
        }]}]}"#;
        let found = find_link(link, &Network::default(), &example().settings.cluster).unwrap();
        assert_eq!(found.addresses, [IpAddr::from([192, 0, 2, 11])]);
    }

    #[test]
    fn the_node_ip_is_never_the_vip_and_needs_no_default_route() {
        let entry = |last: u8, source| json!({ "Address": [192, 0, 2, last], "ScopeString": "global", "ConfigSource": source, "ConfigState": "configured" });
        let described = |own| {
            let link = json!({ "Name": "eth0", "NetworkFile": "/etc/systemd/network/10-kiln.network", "Addresses": [entry(10, "foreign"), own] });
            json!({ "Interfaces": [link] }).to_string()
        };
        let settings = example().settings;
        for (network, source) in [(settings.node.network.clone(), "static"), (Network::default(), "DHCPv4")] {
            let link = find_link(&described(entry(11, source)), &network, &settings.cluster).unwrap();
            assert_eq!(link.addresses, [IpAddr::from([192, 0, 2, 11])]);
            assert!(find_link(&described(entry(12, "foreign")), &network, &settings.cluster).is_err());
        }
    }

    #[test]
    fn with_no_mac_every_card_asks_dhcp_but_only_one_takes_a_fixed_address() {
        let cards = [card(1, false), card(2, true)];
        assert_eq!(choose_cards(&Network::default(), &cards).unwrap(), [cards[0].mac, cards[1].mac]);
        assert_eq!(choose_cards(&example().settings.node.network, &cards).unwrap(), [cards[1].mac]);
    }

    #[test]
    fn an_unknown_mac_is_answered_with_the_machines_cards() {
        let network = Network { mac: Some(card(9, true).mac), ..Network::default() };
        assert!(choose_cards(&network, &[card(1, true)]).unwrap_err().to_string().contains("02:00:00:00:00:01 (eth1)"));
    }
}
