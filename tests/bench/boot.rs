//! How soon a lone control plane is Ready with CoreDNS answering, beside a script that runs `kubeadm init`.

use std::{fs, process::Command, thread, time::Duration};

use kiln_plumbing::process::Run;

use crate::{
    Figure, MIB,
    cluster::{Cluster, eventually, node},
    mib,
    mkosi::Mkosi,
    timed,
};

const NODE: &str = "cp-1";
const MACHINE: &str = ".kiln/local/machines/cp-1";
const SETTLE: Duration = Duration::from_secs(30);

/// Asks at the Service's address, which takes a Ready node, kube-proxy and a ready CoreDNS. It starts no program, since
/// that would slow an emulated node down.
const AWAIT_DNS: &str = r"exec 4<> <(:)
    until { printf 'ID\1\0\0\1\0\0\0\0\0\0\10kube-dns\13kube-system\3svc\7cluster\5local\0\0\1\0\1' >&3 &&
            read -r -t 0.2 -n 1 -u 3; } 3<>/dev/udp/10.96.0.10/53; do
        read -r -t 0.1 -u 4 || true
    done 2>/dev/null";

/// Every process but the kubelet, the pods with their shims, and what runs this.
const HOST_SERVICES: &str = r"for process in /proc/[0-9]*; do
        grep -qE 'kubepods|kubelet|kiln-shell' $process/cgroup || grep -q shim $process/comm ||
            sed -n 's/^Pss:.*/& '$(cat $process/comm)/p $process/smaps_rollup || true
    done 2>/dev/null";

fn lone(keys: &str) -> Cluster {
    Cluster::new(&(node(NODE, "control-plane", 11) + keys))
}

fn await_dns(cluster: &Cluster) {
    cluster.sh(NODE, AWAIT_DNS);
}

fn assert_ready(cluster: &Cluster) {
    cluster.await_sh(NODE, 120, "kubectl --kubeconfig /etc/kubernetes/admin.conf wait --for condition=Ready node/cp-1");
}

pub fn in_containers() -> Vec<Figure> {
    let cluster = lone("");
    let ours = median_start(&cluster, "");
    show_steps(&cluster);
    drop(cluster);

    let cluster = lone("image = 'plain:1'").with_own_repository();
    let layer = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/bench/plain");
    let profile = format!("name = 'plain'\nversion = '1'\nextends = 'default'\nlayers = ['{layer}']");
    fs::write(cluster.at("plain.toml"), profile).unwrap();
    cluster.kiln("build plain.toml");
    let peer = median_start(&cluster, "--no-wait");
    vec![Figure::new("kiln up --driver container, to CoreDNS answering", ours, "s").against(peer, 2.0)]
}

/// Of three starts from nothing. The last one stays up.
fn median_start(cluster: &Cluster, flags: &str) -> f64 {
    let mut starts = [0, 1, 2].map(|round| {
        if round > 0 {
            cluster.kiln("down --yes");
        }
        let seconds = timed(|| {
            cluster.up(flags);
            await_dns(cluster);
        });
        assert_ready(cluster);
        seconds
    });
    starts.sort_by(f64::total_cmp);
    eprintln!("the starts took {starts:.1?} s");
    starts[1]
}

pub fn in_vms() -> Vec<Figure> {
    let plain_disk = Mkosi::set_up().run("plain");
    let cluster = lone("");
    let first = power_on(&cluster);
    show_steps(&cluster);
    let (down, again) = reboot(&cluster);
    show_steps(&cluster);
    thread::sleep(SETTLE);
    let services = cluster.sh(NODE, HOST_SERVICES);
    eprint!("{services}");
    let size: f64 = cluster.sh(NODE, "stat -c %s /usr/bin/kiln-node").trim().parse().unwrap();
    let agent = cluster.sh(NODE, "cat /proc/$(systemctl show --value -p MainPID kiln-node)/status");
    let mut figures = vec![
        Figure::new("host services of an idle node", mib(&services, "Pss:"), "MiB").at_most(100.0),
        Figure::new("kiln-node, stripped", size / MIB, "MiB").at_most(6.0),
        Figure::new("kiln-node, resident when idle", mib(&agent, "VmRSS:"), "MiB").at_most(15.0),
    ];
    for figure in &figures {
        eprintln!("{figure}");
    }
    drop(cluster);

    // The same machine, with another disk.
    let cluster = lone("");
    cluster.kiln("up --no-wait");
    cluster.kiln(&format!("machine off {NODE}"));
    fs::remove_file(cluster.at(MACHINE).join("console.log")).unwrap();
    Command::new("cp").arg(plain_disk).arg(cluster.at(MACHINE).join("disk.raw")).run().unwrap();
    let (peer_first, (peer_down, peer_again)) = (power_on(&cluster), reboot(&cluster));
    figures.extend([
        Figure::new("power-on to CoreDNS answering", first, "s").against(peer_first, 2.0),
        Figure::new("reboot, with the shutdown, to CoreDNS answering", down + again, "s")
            .against(peer_down + peer_again, 2.0),
        Figure::new("reboot, from the firmware on", again, "s").against(peer_again, 2.0),
    ]);
    figures
}

/// Leaves the node idle.
fn power_on(cluster: &Cluster) -> f64 {
    rustix::fs::sync();
    cluster.kiln("up --no-wait");
    let seconds = timed(|| await_boot(cluster, 0));
    eprintln!("the first boot took {seconds:.1} s");
    assert_ready(cluster);
    thread::sleep(SETTLE);
    seconds
}

/// The seconds until the firmware runs again, and from then on.
fn reboot(cluster: &Cluster) -> (f64, f64) {
    let before = console(cluster).len();
    cluster.sh(NODE, "(sleep 0.5; systemctl reboot) &>/dev/null &");
    let down = timed(|| await_console(cluster, before, "BdsDxe"));
    let restarted = console(cluster).len();
    let up = timed(|| await_boot(cluster, restarted));
    eprintln!("the shutdown took {down:.1} s, and the boot after it {up:.1} s");
    assert_ready(cluster);
    (down, up)
}

/// The peer's initrd would take a command too, and end it on leaving.
fn await_boot(cluster: &Cluster, start: usize) {
    await_console(cluster, start, "User Login Management");
    await_dns(cluster);
}

fn console(cluster: &Cluster) -> Vec<u8> {
    fs::read(cluster.at(MACHINE).join("console.log")).unwrap()
}

fn await_console(cluster: &Cluster, start: usize, text: &str) {
    eventually(600, || String::from_utf8_lossy(&console(cluster)[start..]).contains(text).then_some(()).ok_or(text));
}

/// The profile of a boot.
fn show_steps(cluster: &Cluster) {
    eprint!("{}", cluster.sh(NODE, "journalctl --boot --unit kiln-node --output short-monotonic --no-hostname"));
}
