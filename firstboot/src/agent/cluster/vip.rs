//! The control planes' shared address. keepalived moves it, on nothing but each node's own API server's health.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream, ToSocketAddrs},
    path::Path,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use kiln_spec::{digest::Digest, name::ClusterId, net::API_SERVER_PORT, status::Standing};

use super::peers;
use crate::agent::{
    host::systemd::{self, Service},
    kube::client::{LOOPBACK, status_of},
    node::{Agent, Node},
    state::put,
    text::joined,
};

const UNIT: &str = "keepalived.service";

/// keepalived gives the address up while this holds anything but 0.
const FAULT: &str = "/run/kiln/vip/fault";

const LOOK: Duration = Duration::from_secs(1);

/// An API server is not ready for a moment whenever etcd elects a leader. That is no reason to move.
const UNREADY_LOOKS: u32 = 4;

pub fn configure(node: &Node) -> Result<()> {
    let Some(vip) = node.cluster().vip else { return stop() };
    let link = node.link();
    let own = link.addresses.iter().find(|ip| ip.is_ipv4() == vip.is_ipv4());
    let mut others = Vec::new();
    for (name, host) in peers::others(node) {
        let mut addresses =
            (host.to_string(), 0).to_socket_addrs().with_context(|| format!("cannot resolve {name}"))?;
        others.extend(addresses.find(|address| address.is_ipv4() == vip.is_ipv4()).map(|address| address.ip()));
    }
    let own = *own.context("the node has no address of the VIP's family")?;
    if !Path::new(FAULT).exists() {
        put(FAULT, 0o644, "1\n")?;
    }
    let text = config(&node.metadata.cluster_id, &link.name, vip, own, &others);
    Service { unit: UNIT, files: vec![("/etc/keepalived/keepalived.conf", 0o644, text)] }.run_or_reload()
}

pub fn stop() -> Result<()> {
    systemd::stop(UNIT)
}

/// VRRP goes by unicast, so clusters on one LAN never hear each other, whatever their ids.
fn config(cluster: &ClusterId, link: &str, vip: IpAddr, own: IpAddr, others: &[IpAddr]) -> String {
    let id = Digest::of(cluster.as_str()).0[0].max(1);
    // With no peer at all, keepalived would fall back to multicast.
    let nobody: [IpAddr; 1] = [if vip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }];
    let peers = joined(if others.is_empty() { &nobody } else { others }, "\n    ");
    format!(
        "global_defs {{\n  vrrp_version 3\n  max_auto_priority -1\n}}\n\
         track_file api_server {{\n  file {FAULT}\n}}\n\
         vrrp_instance kiln {{\n  state BACKUP\n  nopreempt\n  interface {link}\n  virtual_router_id {id}\n  \
         priority 200\n  advert_int 0.5\n  garp_master_refresh 60\n  unicast_src_ip {own}\n  check_unicast_src\n  \
         unicast_peer {{\n    {peers}\n  }}\n  virtual_ipaddress {{\n    {vip}\n  }}\n  \
         track_file {{\n    api_server weight 0\n  }}\n}}\n"
    )
}

/// Tells keepalived, for ever, whether this node's API server can serve.
pub fn track_health(agent: &'static Agent) {
    let mut unready = UNREADY_LOOKS;
    while agent.node().is_control_plane() {
        let node = agent.node();
        if node.cluster().vip.is_some() {
            let is_member = node.standing() == Standing::Member;
            unready = match node.api().and_then(|api| api.with_patience(3).check_ready()) {
                Ok(()) if is_member => 0,
                Err(error) if status_of(&error).is_some() || is_listening() => unready.saturating_add(1),
                _ => UNREADY_LOOKS,
            };
            let fault = if unready < UNREADY_LOOKS { "0\n" } else { "1\n" };
            node.progress.note("tracking the API server", put(FAULT, 0o644, fault).map(drop));
        }
        thread::sleep(LOOK);
    }
}

fn is_listening() -> bool {
    TcpStream::connect_timeout(&(LOOPBACK, API_SERVER_PORT).into(), LOOK).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vrrp_is_never_multicast_and_depends_only_on_local_health() {
        let ip = |last| IpAddr::from([192, 0, 2, last]);
        let text = |others: &[IpAddr]| config(&ClusterId::from_bytes([1; 16]), "eth0", ip(10), ip(11), others);
        assert!(text(&[ip(12), ip(13)]).contains("unicast_peer {\n    192.0.2.12\n    192.0.2.13\n  }"));
        assert!(text(&[]).contains("unicast_peer {\n    127.0.0.1\n  }"));
        assert!(text(&[]).contains(FAULT) && text(&[]).matches("192.0.2.10").count() == 1);
    }
}
