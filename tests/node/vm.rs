//! What only a booted disk image can show. A boot takes minutes without KVM, so it is all one test.

use kiln_spec::release::{CONTENTS_PATH, Contents};

use crate::{
    NODE,
    cluster::{Cluster, vm_clock},
    one_node, workload,
};

/// What tells one object from a new one of the same name.
const OBJECTS: &str = "kubectl get node/cp-1 namespace/kube-system service/web pod/web \
                       -o jsonpath='{.items[*].metadata.uid}' && cat /etc/machine-id";

#[test]
fn an_ordinary_user_boots_the_image_to_a_ready_node_that_outlasts_a_power_cut() {
    let cluster = Cluster::new(&one_node()).without_root();
    wait_for_a_wrong_clock(&cluster);
    assert!(cluster.kiln("up").contains(" Ready "));
    workload::serve(&cluster, NODE, NODE);
    check_the_host(&cluster);
    check_new_links(&cluster);
    workload::fetch(&cluster, NODE, NODE);
    let before = cluster.await_sh(NODE, 120, OBJECTS);

    cluster.kiln("machine off cp-1");
    cluster.kiln("up");
    assert_eq!(cluster.await_sh(NODE, 120, OBJECTS), before);
    check_the_host(&cluster);
}

fn wait_for_a_wrong_clock(cluster: &Cluster) {
    let early = time::OffsetDateTime::now_utc() - time::Duration::days(2);
    cluster.kiln(&format!("up --no-wait {}", vm_clock(early)));
    cluster.await_console(NODE, 600, "the clock is wrong");
    assert_eq!(cluster.status(NODE)["step"], "clock");
    cluster.sh(NODE, "test ! -e /etc/kubernetes/pki/apiserver.crt; date --set '2 days'");
}

fn check_the_host(cluster: &Cluster) {
    let sh = |script: &str| cluster.sh(NODE, script);
    assert!(sh("! touch /usr/bin/new 2>&1").contains("Read-only file system"));
    assert_eq!(sh("tail -n +2 /proc/swaps"), "");
    assert_eq!(sh("systemctl list-units --state=failed --no-legend"), "");
    assert_eq!(sh("systemctl show --value -p ActiveState systemd-timesyncd"), "inactive\n");

    let contents: Contents = serde_json::from_str(&sh(&format!("cat {CONTENTS_PATH}"))).unwrap();
    assert_eq!(sh("uname -r").trim(), contents.kernel);
    let loaded = sh("cut -d ' ' -f 1 /proc/modules");
    let required = ["overlay", "br_netfilter", "iptable_nat", "ip_vs", "ip_vs_rr"];
    for module in contents.modules.iter().map(String::as_str).chain(required) {
        assert!(loaded.lines().any(|line| line == module), "{module} is not loaded");
    }
    let required = [("net.ipv4.ip_forward", "1"), ("net.bridge.bridge-nf-call-iptables", "1")];
    let listed = contents.sysctl.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let (names, values): (Vec<&str>, Vec<&str>) = listed.chain(required).unzip();
    let in_force = sh(&format!("cd /proc/sys; cat {}", names.join(" ").replace('.', "/")));
    assert_eq!(in_force.lines().collect::<Vec<_>>(), values, "{names:?}");
}

/// A CNI reads a link's MAC as it makes the link, and routes in ways that a reverse path filter drops.
fn check_new_links(cluster: &Cluster) {
    let script = "udevadm control --stop-exec-queue
        ip link add vxlan.test type vxlan id 42 dstport 4789
        cat /sys/class/net/vxlan.test/address
        udevadm control --start-exec-queue
        udevadm wait /sys/class/net/vxlan.test
        cat /sys/class/net/vxlan.test/address
        sort -u /proc/sys/net/ipv4/conf/*/rp_filter";
    let said = cluster.sh(NODE, script);
    let [made, settled, filters @ ..] = &said.lines().collect::<Vec<_>>()[..] else { panic!("{said}") };
    assert_eq!(made, settled);
    assert_eq!(filters, ["0"]);
}
