//! A node's network as the files of systemd-networkd.

use kiln_spec::{
    metadata::{BondMode, ClusterSettings, Network, Route},
    net::Mac,
};

use crate::agent::text::joined;

pub const FOLDER: &str = "/etc/systemd/network";

/// Starts the name of each of our files.
pub const PREFIX: &str = "10-kiln";

/// Of the interface that the cluster uses.
pub const MAIN: &str = "10-kiln.network";

/// A lease on a further interface must not take the default route.
const FURTHER_METRIC: u32 = 2048;

pub struct Plan<'a> {
    pub network: &'a Network,
    pub cluster: &'a ClusterSettings,
    /// The cards of the cluster's interface.
    pub cards: &'a [Mac],
    /// How networkd finds a card.
    pub mac_key: &'a str,
    /// More lines for the cluster's interface.
    pub extra: &'a [String],
}

/// A card or a bond, with the interfaces on it.
struct Carrier<'a> {
    cards: Vec<Mac>,
    bond: Option<BondMode>,
    /// Each with its place among all interfaces.
    interfaces: Vec<(usize, &'a Network)>,
}

impl Plan<'_> {
    /// Each name, and its text.
    pub fn files(&self) -> Vec<(String, String)> {
        let mut all = Vec::new();
        let mut bonds = 0..;
        for (index, carrier) in self.carriers().iter().enumerate() {
            let mut selector = format!("{}={}", self.mac_key, joined(&carrier.cards, " "));
            let mut short_name = format!("net{index}");
            let link = carrier.mtu().map_or_default(|mtu| format!("\n[Link]\nMTUBytes={mtu}\n"));
            if let Some(mode) = carrier.bond {
                short_name = format!("bond{}", bonds.next().unwrap_or(0));
                all.push(device(&short_name, &bond(mode, carrier.cards[0])));
                let members = format!("[Match]\n{selector}\n{link}\n[Network]\nBond={short_name}\n");
                all.push((format!("{PREFIX}-{short_name}-members.network"), members));
                selector = format!("Name={short_name}");
            }
            let (mut vlans, mut untagged) = (Vec::new(), None);
            for &(place, interface) in &carrier.interfaces {
                let Some(id) = interface.vlan else {
                    untagged = Some((place, interface));
                    continue;
                };
                let name = format!("{short_name}.{id}");
                // It would take its carrier's, which a neighbour may have raised.
                let mtu = interface.mtu.unwrap_or(1500);
                all.push(device(&name, &format!("Kind=vlan\nMTUBytes={mtu}\n\n[VLAN]\nId={id}\n")));
                let text = format!("[Match]\nName={name}\n\n[Link]\nMTUBytes={mtu}\n\n[Network]\n");
                all.push((file_name(place), text + &self.addressing(place, interface)));
                vlans.push(format!("VLAN={name}\n"));
            }
            let (name, rest) = match untagged {
                Some((place, interface)) => (file_name(place), self.addressing(place, interface)),
                None => (format!("{PREFIX}-{short_name}.network"), "LinkLocalAddressing=no\nIPv6AcceptRA=no\n".into()),
            };
            all.push((name, format!("[Match]\n{selector}\n{link}\n[Network]\n{}{rest}", vlans.concat())));
        }
        all
    }

    fn carriers(&self) -> Vec<Carrier<'_>> {
        let mut carriers: Vec<Carrier> = Vec::new();
        for (place, interface) in self.network.all().enumerate() {
            let cards = Some(interface.own_macs()).filter(|own| !own.is_empty()).unwrap_or_else(|| self.cards.to_vec());
            match carriers.iter_mut().find(|carrier| carrier.cards == cards) {
                Some(carrier) => carrier.interfaces.push((place, interface)),
                None => carriers.push(Carrier {
                    cards,
                    bond: interface.bond.as_ref().map(|bond| bond.mode),
                    interfaces: vec![(place, interface)],
                }),
            }
        }
        carriers
    }

    /// The rest of the section `[Network]`, and what follows it.
    fn addressing(&self, place: usize, network: &Network) -> String {
        let is_main = place == 0;
        let is_fixed = |v4: bool| network.addresses.iter().any(|address| address.ip().is_ipv4() == v4);
        let is_used = |v4: bool| is_main && self.cluster.pod_subnets.iter().any(|subnet| subnet.is_ipv4() == v4);
        let is_asked = |v4: bool| !is_fixed(v4) && is_used(v4);
        let dhcp = match (is_asked(true) || network.addresses.is_empty(), is_asked(false)) {
            (true, true) => "yes",
            (true, false) => "ipv4",
            (false, true) => "ipv6",
            (false, false) => "no",
        };
        // The VIP is not networkd's to remove.
        let mut lines = vec![format!("DHCP={dhcp}\nKeepConfiguration=static")];
        lines.extend(is_asked(false).then(|| "IPv6AcceptRA=yes".into()));
        lines.extend(network.addresses.iter().map(|address| format!("Address={address}")));
        lines.extend(self.extra.iter().filter(|_| is_main).cloned());
        let uses_mtu = if network.mtu.is_some() { "no" } else { "yes" };
        lines.push(format!("\n[DHCPv4]\nClientIdentifier=mac\nUseHostname=no\nUseDomains=yes\nUseMTU={uses_mtu}"));
        lines.extend((!is_main).then(|| format!("RouteMetric={FURTHER_METRIC}")));
        lines.extend(network.gateways.iter().map(|gateway| format!("\n[Route]\nGateway={gateway}\nGatewayOnLink=yes")));
        for Route { to, via, metric } in &network.routes {
            lines.push(format!("\n[Route]\nDestination={to}"));
            lines.extend(via.map(|via| format!("Gateway={via}\nGatewayOnLink=yes")));
            lines.extend(metric.map(|metric| format!("Metric={metric}")));
        }
        // Without a route the host would refuse a Service's address before kube-proxy's rules could see it.
        for subnet in self.cluster.service_subnets.iter().filter(|_| is_main) {
            if !network.gateways.iter().any(|gateway| gateway.is_ipv4() == subnet.is_ipv4()) {
                lines.push(format!("\n[Route]\nDestination={subnet}\nMetric=4096"));
            }
        }
        lines.join("\n") + "\n"
    }
}

impl Carrier<'_> {
    /// Enough for every interface on it.
    fn mtu(&self) -> Option<u32> {
        let all = || self.interfaces.iter().map(|(_, interface)| interface.mtu);
        all().any(|mtu| mtu.is_some()).then(|| all().map(|mtu| mtu.unwrap_or(1500)).max()).flatten()
    }
}

fn device(name: &str, rest: &str) -> (String, String) {
    (format!("{PREFIX}-{name}.netdev"), format!("[NetDev]\nName={name}\n{rest}"))
}

fn file_name(place: usize) -> String {
    if place == 0 { MAIN.to_owned() } else { format!("{PREFIX}-{place}.network") }
}

/// It has its first member's address, so that a DHCP reservation for the machine holds for the bond.
fn bond(mode: BondMode, mac: Mac) -> String {
    let mode = match mode {
        BondMode::Lacp => "802.3ad\nLACPTransmitRate=fast\nTransmitHashPolicy=layer3+4",
        BondMode::ActiveBackup => "active-backup",
    };
    format!("Kind=bond\nMACAddress={mac}\n\n[Bond]\nMIIMonitorSec=100ms\nMode={mode}\n")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use kiln_spec::metadata::example;
    use serde_json::json;

    use super::*;
    use crate::platform::Platform;

    const A: &str = "02:00:00:00:00:01";
    const B: &str = "02:00:00:00:00:02";

    fn files(network: serde_json::Value) -> BTreeMap<String, String> {
        let (network, cluster): (Network, _) = (serde_json::from_value(network).unwrap(), example().settings.cluster);
        network.check().unwrap();
        let (cards, mac_key) = (network.own_macs(), Platform::Machine.mac_key());
        let plan = Plan { network: &network, cluster: &cluster, cards: &cards, mac_key, extra: &[] };
        plan.files().into_iter().collect()
    }

    #[test]
    fn services_are_routed_where_there_is_no_gateway() {
        let text = |gateways: &[&str]| files(json!({ "mac": A, "addresses": ["192.0.2.11/24"], "gateways": gateways }));
        assert!(text(&[])[MAIN].contains("Destination=10.96.0.0/12"));
        let text = &text(&["192.0.2.1"])[MAIN];
        assert!(text.contains(&format!("PermanentMACAddress={A}\n")) && !text.contains("Destination"));
    }

    #[test]
    fn vlans_share_their_bond_which_carries_the_largest_mtu() {
        let storage = json!({ "vlan": 20, "mtu": 9000, "routes": [{ "to": "10.1.0.0/16", "via": "10.0.0.1" }] });
        let files =
            files(json!({ "bond": { "mode": "lacp", "members": [A, B] }, "vlan": 10, "interfaces": [storage] }));
        assert!(files["10-kiln-bond0-members.network"].starts_with(&format!("[Match]\nPermanentMACAddress={A} {B}\n")));
        assert!(files["10-kiln-bond0.network"].contains("MTUBytes=9000\n\n[Network]\nVLAN=bond0.10\nVLAN=bond0.20\n"));
        assert!(files[MAIN].contains("Name=bond0.10\n\n[Link]\nMTUBytes=1500\n"));
        assert!(
            files["10-kiln-1.network"]
                .contains("RouteMetric=2048\n\n[Route]\nDestination=10.1.0.0/16\nGateway=10.0.0.1")
        );
        assert_eq!(files.len(), 7);
    }
}
