//! The node's address, and what it leaves to others.

use crate::{NODE, cluster::Cluster, workload};

const NODE_IP: &str = "kubectl get node cp-1 -o jsonpath='{.status.addresses[?(@.type==\"InternalIP\")].address}'";

/// Sets what the package linux-sysctl-defaults does, and applies it as udev would to a new link.
const FILTERS_UNDER_DEBIANS_DEFAULTS: &str = "mkdir -p /run/sysctl.d
    printf 'net.ipv4.conf.%s.rp_filter = 2\\n' default '*' >/run/sysctl.d/50-default.conf
    /usr/lib/systemd/systemd-sysctl --prefix /net/ipv4/conf
    sort -u /proc/sys/net/ipv4/conf/*/rp_filter";

#[test]
fn a_node_needs_no_default_route_and_leaves_what_others_set_up() {
    let text = "[[node]]\nname = 'CP-1'\nrole = 'control-plane'\naddress = '192.0.2.11/24'\n\
                dns = ['127.0.0.53', '192.0.2.53']";
    let cluster = Cluster::new(text);
    cluster.up("");
    assert_eq!(cluster.sh(NODE, "ip route show default; cat /proc/sys/kernel/hostname"), "cp-1\n");
    workload::serve(&cluster, NODE, NODE);
    workload::fetch(&cluster, NODE, NODE);
    let upstream = "cat /proc/$(busybox pidof coredns | cut -d ' ' -f 1)/root/etc/resolv.conf";
    assert_eq!(cluster.await_sh(NODE, 60, upstream).trim(), "nameserver 192.0.2.53");
    // A try that came before kube-proxy's rules must leave nothing that its retries would follow.
    let early = "nsenter -n -t $(busybox pidof -s coredns) timeout 1 bash -c ': </dev/tcp/10.96.0.77/80' || true";
    assert_eq!(cluster.sh(NODE, &format!("{early}; conntrack -L -d 10.96.0.77")), "");
    assert_eq!(cluster.sh(NODE, "sort -u /proc/sys/net/ipv4/conf/*/rp_filter"), "0\n");
    assert_eq!(cluster.sh(NODE, FILTERS_UNDER_DEBIANS_DEFAULTS), "0\n");

    // What a VIP and a CNI would add. The address sorts before the node's own.
    let foreign = "ip address add 192.0.2.10/24 dev eth0
        ip route add 10.99.0.0/24 via 192.0.2.99
        ip rule add from 10.99.0.0/24 lookup 99
        ip link add theirs type bridge; ip address add 10.98.0.1/24 dev theirs; ip link set theirs up";
    cluster.sh(NODE, foreign);
    let look = "ip -4 -br address show eth0; ip -4 -br address show theirs; ip route show 10.99.0.0/24; ip rule";
    let before = cluster.sh(NODE, look);
    let settle = "/usr/lib/systemd/systemd-networkd-wait-online -i eth0 --timeout 60";
    cluster.sh(NODE, &format!("systemctl restart systemd-networkd; {settle}; networkctl reconfigure eth0; {settle}"));
    cluster.sh(NODE, "systemctl restart kiln-node kubelet");
    cluster.up("");
    assert_eq!(cluster.sh(NODE, look), before);
    assert_eq!(cluster.sh(NODE, NODE_IP), "192.0.2.11");
    assert_eq!(cluster.status(NODE)["addresses"], serde_json::json!(["192.0.2.11"]));
}

#[test]
fn a_node_without_an_address_takes_one_from_dhcp() {
    let cluster = Cluster::new("[[node]]\nname = 'cp-1'\nrole = 'control-plane'");
    cluster.up("");
    assert_eq!(cluster.sh(NODE, NODE_IP), "192.0.2.2");
    assert_eq!(
        cluster.sh(NODE, "grep cp-1 /etc/hosts; cat /etc/resolv.conf"),
        "192.0.2.2 cp-1\nnameserver 192.0.2.1\n"
    );
}
