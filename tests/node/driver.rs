//! What `kiln up` and `kiln down` do to the host.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::{
        fs::FileExt,
        process::{CommandExt, ExitStatusExt},
    },
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use kiln::release::Repository;
use kiln_plumbing::process::Run;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{
    NODE,
    cluster::{self, Cluster, eventually},
    host, one_node,
};

/// What the host's other users would notice.
fn settings() -> String {
    host(
        "cat /proc/self/mountinfo; ip -br link; ip -br address; ip route; ip netns; nft -s list ruleset; cd /proc/sys
         grep . vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,hostname,core_pattern,pid_max} \
            kernel/keys/root_max* fs/{file-max,nr_open,inotify/*} net/ipv4/ip_forward net/netfilter/nf_conntrack_max",
    )
}

/// The ids of the `kiln` processes that run the cluster.
fn daemons(cluster: &Cluster) -> Vec<String> {
    let folder = cluster.at(".kiln/local").display().to_string();
    let names_folder =
        |pid: &String| fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains(&folder));
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(names_folder)
        .collect()
}

/// A node's cgroups cannot go while it has a process, nor its loop devices while it has a mount.
fn assert_nothing_is_left(cluster: &Cluster, once_running: &[String]) {
    eventually(30, || {
        let folder = cluster.at("").display().to_string();
        let loops = host(&format!("losetup --list --noheadings | grep -F {folder} || true"));
        let cgroups = once_running
            .iter()
            .map(|pid| host(&format!("find /sys/fs/cgroup -name 'kiln-{pid}-*' 2>/dev/null || true")));
        let left: String = daemons(cluster).into_iter().chain(cgroups).chain([loops]).collect();
        if left.is_empty() { Ok(()) } else { Err(left) }
    });
    assert!(!cluster.at(".kiln").exists());
}

#[test]
fn a_cluster_changes_nothing_on_the_host_and_down_takes_all_of_it_back() {
    let cluster = Cluster::new(&one_node()).with_own_repository();
    let before = settings();
    cluster.up("");
    cluster.await_sh(NODE, 120, "iptables-save | grep KUBE-SERVICES");
    assert_eq!(settings(), before);
    let first = cluster.sh(NODE, "kubectl get namespace kube-system -o jsonpath={.metadata.uid}");
    let running = daemons(&cluster);
    assert_eq!(running.len(), 2, "the switch and the machine");
    cluster.kiln("down --yes");
    assert_nothing_is_left(&cluster, &running);
    assert_eq!(settings(), before);

    // The secrets stay, and serve a new cluster.
    cluster.up("");
    assert_ne!(cluster.sh(NODE, "kubectl get namespace kube-system -o jsonpath={.metadata.uid}"), first);
    let mut running = daemons(&cluster);
    host(&format!("kill -KILL {}", running.join(" ")));
    eventually(30, || if daemons(&cluster).is_empty() { Ok(()) } else { Err("they still run") });
    cluster.up("");
    running.extend(daemons(&cluster));
    host(&format!("kill -KILL {}", daemons(&cluster).join(" ")));
    cluster.kiln("down --yes");
    assert_nothing_is_left(&cluster, &running);
}

#[test]
fn down_takes_back_what_a_killed_up_began() {
    let cluster = Cluster::new(&(one_node() + &cluster::node("worker", "worker", 21))).with_own_repository();
    for delay in [0, 5, 20, 50, 100, 200, 500] {
        let mut up = cluster.command().args(["up", "--driver", "container"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(up.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("Starting")));
        thread::sleep(Duration::from_millis(delay));
        up.kill().unwrap();
        up.wait().unwrap();
        let running = daemons(&cluster);
        cluster.kiln("down --yes");
        assert_nothing_is_left(&cluster, &running);
    }
}

#[test]
fn ctrl_c_switches_off_what_up_has_started() {
    let cluster = Cluster::new(&(one_node() + &cluster::node("worker", "worker", 21))).with_own_repository();
    let interrupt = |flags: &str, delay| {
        let mut up = cluster.command().args(flags.split(' ')).process_group(0).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(up.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("Starting")));
        thread::sleep(Duration::from_millis(delay));
        kill_process_group(Pid::from_child(&up), Signal::INT).unwrap();
        assert_eq!(up.wait().unwrap().signal(), Some(2));
    };
    for delay in [0, 50, 300, 2000] {
        interrupt("up --driver container --vm worker", delay);
        eventually(10, || if daemons(&cluster).is_empty() { Ok(()) } else { Err("they still run") });
        assert_eq!(host(&format!("find {} -name '*partial*'", cluster.at(".kiln").display())), "");
    }
    cluster.up("--only cp-1 --no-wait");
    interrupt("up", 2000);
    let listed: serde_json::Value = serde_json::from_str(&cluster.kiln("machine list --json")).unwrap();
    assert_eq!([&listed[0]["power"], &listed[1]["power"]], ["on", "off"]);
    assert_eq!(daemons(&cluster).len(), 2, "the switch stays for the machine that was on before");
    let console = cluster.kiln("machine console cp-1 --json");
    assert!(console.contains("step network") && console.lines().all(|line| line.starts_with("{\"line\":")));
    let refusal = cluster.try_kiln("down").unwrap_err().to_string();
    assert!(refusal.contains("erases all data of cp-1") && refusal.contains("--yes"), "{refusal}");
}

#[test]
fn deleting_the_folder_ends_its_cluster() {
    let cluster = Cluster::new(&one_node()).with_own_repository();
    cluster.up("--no-wait");
    let running = daemons(&cluster);
    eventually(30, || fs::remove_dir_all(cluster.at(".kiln")));
    assert_nothing_is_left(&cluster, &running);
}

#[test]
fn what_cannot_work_is_refused_before_anything_starts() {
    let cluster = Cluster::new(&one_node()).with_own_repository();
    let refusal = |command: &mut Command| command.run().unwrap_err().to_string();
    let up = |more: &str| cluster.try_kiln(&format!("up --no-wait {more}")).unwrap_err().to_string();
    assert!(up("--vm cp1").contains("did you mean `cp-1`"));
    let lacking = refusal(cluster.command().env("PATH", "/nowhere").args(["up", "--driver", "container"]));
    assert!(lacking.contains("install iproute2") && lacking.contains("install util-linux"), "{lacking}");

    cluster.up("--no-wait");
    assert!(up("--driver vm").contains("cp-1 exists as a container"));
    fs::copy(cluster.at("cluster.toml"), cluster.at("other.toml")).unwrap();
    assert!(refusal(cluster.command().args(["down", "-c", "other.toml"])).contains("-c cluster.toml"));
    cluster.kiln("down --yes");

    let release = Repository::open(&cluster.at("images")).unwrap().find(cluster::image::IMAGE).unwrap();
    let lowest = release.content(release.manifest.layers[0].blob);
    fs::File::options().write(true).open(lowest.path().unwrap()).unwrap().write_all_at(b"damage", 1 << 20).unwrap();
    let damaged = up("--driver container");
    assert!(damaged.contains("do not match their digest"), "{damaged}");
    assert_eq!(daemons(&cluster), [""; 0]);
}

#[test]
fn with_no_cluster_file_it_is_one_node_of_the_default_profile() {
    let cluster = Cluster::new("").with_own_repository();
    fs::remove_file(cluster.at("cluster.toml")).unwrap();
    cluster.up("");
    assert_eq!(cluster.status("node-1")["release"], "default:0.1.0");
    assert!(cluster.kiln("machine exec node-1 -- kubectl get nodes").contains(" Ready "));
    cluster.kiln("down --yes");
    assert_eq!(host(&format!("cd {}; ls -A | grep -v '[.]lock$'", cluster.at("").display())), "images\n");
}

#[test]
fn a_command_outlasts_being_stopped_and_holds_no_reboot_up() {
    let cluster = Cluster::new(&one_node());
    cluster.up("--no-wait");
    // At its end systemd stops every process for a moment.
    assert_eq!(cluster.sh(NODE, "(sleep 1; kill -CONT $$) & kill -STOP $$; echo went on"), "went on\n");
    cluster.await_sh(NODE, 60, "systemctl is-active multi-user.target");
    let ended = cluster.try_sh(NODE, "touch /run/earlier; systemctl reboot; sleep infinity").unwrap_err();
    assert!(ended.to_string().contains("signal"), "{ended}");
    cluster.await_sh(NODE, 120, "test ! -e /run/earlier");
}
