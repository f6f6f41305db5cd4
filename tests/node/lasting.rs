//! What a boot keeps, and what it makes anew.

use std::{fs, process::Command};

use kiln_plumbing::{file, process::Run};

use crate::{
    NODE,
    cluster::{self, Cluster, image},
    one_node, power, workload,
};

/// Gives the cluster's image these files, in place of those that an earlier call gave it.
fn bake(cluster: &Cluster, files: &[(&str, &str)]) {
    let shared = ["test.toml", "test.lock", "probe"].map(|name| image::repository().with_file_name(name));
    Command::new("cp").arg("-r").args(shared).arg(cluster.at("")).run().unwrap();
    fs::remove_dir_all(cluster.at("probe/files")).ok();
    for (path, text) in files {
        file::write(cluster.at(&format!("probe/files{path}")), 0o644, text).unwrap();
    }
    cluster.kiln("build test.toml");
}

#[test]
fn another_image_brings_its_own_files_and_the_node_keeps_its_data() {
    let cluster = Cluster::new(&one_node()).with_own_repository();
    bake(&cluster, &[("/etc/site", "old"), ("/opt/site/kept", "old"), ("/opt/site/dropped", "old")]);
    cluster.up("");
    let lasting = "/opt/cni/bin/theirs /opt/site/theirs /etc/cni/net.d/theirs /etc/kubernetes/theirs /var/lib/theirs";
    cluster.sh(NODE, &format!("echo edited | tee /etc/site /etc/stray /opt/cni/bin/loopback {lasting}"));
    let identity = "cat /etc/machine-id; kubectl get namespace kube-system -o jsonpath={.metadata.uid}";
    let before = cluster.sh(NODE, identity);
    cluster.sh(NODE, &format!("ctr -n k8s.io images delete --sync {}", image::BUSYBOX));

    cluster.kiln("machine off cp-1");
    bake(&cluster, &[("/etc/site", "new"), ("/opt/site/kept", "new")]);
    cluster.up("");
    assert_eq!(cluster.sh(NODE, "cat /etc/site /opt/site/kept; ls /opt/site"), "newnewkept\ntheirs\n");
    assert_eq!(cluster.sh(NODE, &format!("test ! -e /etc/stray; cat {lasting}")), "edited\n".repeat(5));
    assert_eq!(cluster.sh(NODE, identity), before);

    // It needs the image that was deleted, and the plugin that was overwritten.
    workload::serve(&cluster, NODE, NODE);
    workload::fetch(&cluster, NODE, NODE);
    let images = cluster.sh(NODE, "ctr -n k8s.io images list | tail -n +2 | grep -v ^sha256:");
    assert!(images.lines().all(|image| image.contains("io.cri-containerd.pinned=pinned")), "{images}");
}

#[test]
fn nothing_can_be_written_where_a_reboot_would_lose_it_unseen() {
    let cluster = Cluster::new(&one_node());
    cluster.up("--no-wait");
    for path in ["/data", "/usr/local/bin/new", "/boot/new"] {
        assert!(cluster.sh(NODE, &format!("! mkdir -p {path} 2>&1")).contains("Read-only file system"), "{path}");
    }
    assert_eq!(cluster.sh(NODE, "cat <(echo piped)"), "piped\n");
    // The controller manager mounts it, and could not make it.
    cluster.sh(NODE, "test -d /usr/libexec/kubernetes/kubelet-plugins/volume/exec");
    assert_eq!(cluster.sh(NODE, "findmnt -no PROPAGATION -T /var/lib"), "shared\n");
}

#[test]
fn each_node_makes_an_identity_that_lasts_until_it_is_wiped() {
    let cluster = Cluster::new(&(one_node() + &cluster::node("worker", "worker", 21)));
    let ids = |node| cluster.sh(node, "cat /etc/machine-id /proc/sys/kernel/random/boot_id");
    let (machine, boot) = (|ids: &str| ids[..32].to_owned(), |ids: &str| ids[33..].to_owned());
    cluster.up("--no-wait");
    let first = ids("worker");
    assert_ne!(machine(&first), machine(&ids(NODE)));

    cluster.await_sh("worker", 60, "systemctl is-active multi-user.target");
    // The command may be ended by the reboot that it asks for.
    cluster.try_sh("worker", "systemctl reboot").ok();
    let second = cluster::eventually(120, || {
        let ids = cluster.try_sh("worker", "cat /etc/machine-id /proc/sys/kernel/random/boot_id")?;
        anyhow::ensure!(boot(&ids) != boot(&first), "it has not rebooted");
        Ok(ids)
    });
    assert_eq!(machine(&second), machine(&first));

    cluster.kiln("machine wipe worker --yes");
    cluster.up("--no-wait");
    assert_ne!(machine(&ids("worker")), machine(&first));
}

#[test]
fn at_a_reboot_the_api_server_leaves_its_service_while_it_still_has_its_etcd() {
    let cluster = Cluster::new(&one_node());
    cluster.up("");
    cluster.try_sh(NODE, "systemctl reboot").ok();
    let said = cluster.await_sh(NODE, 180, "kubectl -n kube-system logs --previous kube-apiserver-cp-1 | grep .");
    assert!(said.contains(r#"Resetting endpoints for master service "kubernetes" to []"#), "{said}");
}

#[test]
fn a_power_cut_in_any_step_is_mended_by_the_next_boot() {
    let cluster = Cluster::new(&one_node());
    power::cut_in_each_step(&cluster, NODE, &[0, 700]);
    cluster.up("");
    workload::serve(&cluster, NODE, NODE);
    workload::fetch(&cluster, NODE, NODE);
}

#[test]
fn pods_come_back_when_a_power_cut_has_emptied_what_the_cni_noted() {
    let cluster = Cluster::new(&one_node());
    cluster.up("");
    workload::serve(&cluster, NODE, NODE);
    workload::fetch(&cluster, NODE, NODE);
    // A container keeps the host's page cache, so the loss is played.
    cluster.sh(NODE, "find /var/lib/cni -type f -print -exec truncate --size 0 {} + | grep results");
    cluster.kiln("machine off cp-1");
    cluster.up("");
    workload::fetch(&cluster, NODE, NODE);
}
