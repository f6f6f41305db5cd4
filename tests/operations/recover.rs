//! Removing nodes and losing all control planes, on three of them with a VIP and a worker.

use std::fs;

use anyhow::ensure;
use serde_json::json;

use crate::{
    assert_has,
    cluster::{Cluster, eventually, image::BUSYBOX, node},
    node_names, refused, stage, stored_secret, voters,
};

#[test]
fn nodes_are_replaced_and_a_cluster_comes_back_from_a_snapshot() {
    let control_planes = [1, 2, 3].map(|n| node(&format!("cp-{n}"), "control-plane", 10 + n)).concat();
    let lab = Cluster::new(&format!("control_plane.vip = '192.0.2.10'\n{control_planes}{}", node("w", "worker", 21)));
    lab.up("");
    for part in [remove_a_live_worker, remove_a_dead_control_plane, lose_every_control_plane, go_back_by_force] {
        part(&lab);
    }
}

fn await_standing(lab: &Cluster, node: &str, standing: &str) {
    eventually(120, || {
        let status = lab.status(node);
        ensure!(status["standing"] == standing, "{status}");
        Ok(())
    });
}

fn start_pod(lab: &Cluster, name: &str) {
    let container = json!({ "name": "sleep", "image": BUSYBOX, "args": ["sleep", "1d"] });
    let spec = json!({ "terminationGracePeriodSeconds": 1, "containers": [container] });
    lab.await_sh("cp-1", 90, "kubectl get serviceaccount default");
    lab.apply("cp-1", &json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec }));
    lab.sh("cp-1", &format!("kubectl wait --for condition=Ready pod/{name} --timeout 3m"));
}

fn remove_a_live_worker(lab: &Cluster) {
    stage("remove a live worker");
    refused(lab, "remove cp-4 --yes", &["no node `cp-4`"]);
    start_pod(lab, "unowned");
    refused(lab, "remove w --yes", &["unowned", "--force"]);
    lab.kiln("remove w --yes --force");
    assert_eq!(node_names(lab, "cp-1"), "cp-1 cp-2 cp-3");
    assert_eq!(lab.status("w")["standing"], "removed");
    assert!(!lab.sh("w", "ctr --namespace k8s.io tasks list").contains("RUNNING"));

    stage("its old seed is void, and a new one takes the name");
    lab.kiln("machine wipe w --yes");
    lab.up("--keep-metadata --no-wait");
    await_standing(lab, "w", "removed");
    lab.kiln("machine wipe w --yes");
    lab.up("");
    start_pod(lab, "survivor");
}

fn remove_a_dead_control_plane(lab: &Cluster) {
    stage("remove a dead control plane");
    lab.kiln("machine off cp-1");
    eventually(90, || lab.try_kiln("apply --dry-run"));
    refused(lab, "remove cp-2 --yes", &["cp-2 is not removed", "quorum"]);
    assert_eq!(lab.sh("cp-2", "kubectl get node cp-2 -o jsonpath='{.spec.unschedulable}'"), "");
    let removal = lab.command().args(["remove", "cp-1", "--yes"]).output().unwrap();
    assert_has(&String::from_utf8_lossy(&removal.stderr), &["removed cp-1\n", "still knows the cluster's CA keys"]);
    assert_eq!((voters(lab, "cp-2"), node_names(lab, "cp-2")), ("cp-2 cp-3".into(), "cp-2 cp-3 w".into()));

    stage("it comes back to life, and stays out");
    lab.up("--keep-metadata --no-wait");
    await_standing(lab, "cp-1", "removed");
    lab.kiln("machine wipe cp-1 --yes");
    lab.up("");
    assert_eq!(voters(lab, "cp-1"), "cp-1 cp-2 cp-3");
}

fn config_maps(lab: &Cluster, node: &str) -> String {
    lab.await_sh(node, 60, "kubectl get configmaps -o jsonpath='{.items[*].metadata.name}'")
}

fn lose_every_control_plane(lab: &Cluster) {
    stage("lose every control plane");
    lab.sh("cp-2", "kubectl create configmap before; kubectl create secret generic kept --from-literal word=swordfish");
    lab.kiln("etcd backup -o etcd.db");
    lab.sh("cp-2", "kubectl create configmap after");
    assert!(!stored_secret(lab, "cp-2", "kept").contains("swordfish"));
    refused(lab, "etcd restore etcd.db --yes", &["still has data", "--force"]);

    lab.kiln("machine wipe cp-1 cp-2 cp-3 --yes");
    lab.up("--no-wait");
    for name in ["cp-1", "cp-2", "cp-3"] {
        eventually(120, || {
            let status = lab.status(name);
            ensure!(status["error"].as_str().is_some_and(|error| error.contains("kiln etcd restore")), "{status}");
            Ok(())
        });
    }
    let snapshot = fs::read(lab.at("etcd.db")).unwrap();
    fs::write(lab.at("short.db"), &snapshot[..snapshot.len() - 4096]).unwrap();
    refused(lab, "etcd restore short.db --yes", &["not a whole etcd snapshot"]);
    lab.kiln("etcd restore etcd.db --yes --node cp-2");
    lab.kiln("status --wait 8m");
    assert_eq!(voters(lab, "cp-3"), "cp-1 cp-2 cp-3");
    assert_eq!(config_maps(lab, "cp-1"), "before kube-root-ca.crt");
    assert_eq!(lab.sh("cp-3", "kubectl get secret kept -o jsonpath='{.data.word}' | base64 -d"), "swordfish");
    // The worker ran on throughout, and takes new work.
    assert_eq!(lab.await_sh("cp-1", 60, "kubectl exec survivor -- busybox echo here"), "here\n");
    start_pod(lab, "new");
    lab.kiln("apply --yes");
}

fn go_back_by_force(lab: &Cluster) {
    stage("restore over a running cluster");
    lab.sh("cp-1", "kubectl create configmap later");
    lab.kiln("etcd restore etcd.db --yes --force");
    lab.kiln("status --wait 8m");
    assert_eq!(voters(lab, "cp-1"), "cp-1 cp-2 cp-3");
    for name in ["cp-1", "cp-2", "cp-3"] {
        assert_eq!(config_maps(lab, name), "before kube-root-ca.crt");
    }

    stage("remove a live control plane");
    lab.kiln("remove cp-1 --yes");
    assert_eq!(voters(lab, "cp-2"), "cp-2 cp-3");
    lab.await_sh("cp-2", 60, "kubectl --server https://192.0.2.10:6443 get nodes");
    assert_eq!(lab.status("cp-1")["holds_vip"], false);
}
