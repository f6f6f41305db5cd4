//! How long the API is away when the VIP's holder fails, as a worker sees it.

use std::{thread, time::Duration};

use crate::{
    Figure,
    cluster::Cluster,
    four::{self, CONTROL_PLANES, VIP, WORKER, assert_whole, others_than, vip_holder},
};

/// Notes the time of each answer through the VIP. A try that the failure swallows costs up to half a second.
const POLL: &str = "while sleep 0.1; do
    kubectl --kubeconfig /etc/kubernetes/kubelet.conf --request-timeout 500ms get --raw /version > /dev/null 2>&1 &&
        date +%s.%N
done > /run/answers";

/// The kubelet could otherwise have it back before the VIP has left.
const KILL_SERVER: &str = "rm /etc/kubernetes/manifests/kube-apiserver.yaml; kill -9 $(busybox pidof kube-apiserver)";

pub fn measure() -> Vec<Figure> {
    let cluster = four::cluster(VIP, "");
    cluster.up("");
    cluster.sh(WORKER, &format!("echo '{POLL}' > /run/poll"));
    let first = vip_holder(&cluster, &CONTROL_PLANES);
    let dead_server = longest_gap(&cluster, "first", |holder| cluster.sh(holder, KILL_SERVER));
    cluster.sh(first, "systemctl restart kiln-node");
    assert_whole(&cluster);
    let dead_machine = longest_gap(&cluster, "second", |holder| cluster.kiln(&format!("machine off {holder}")));
    vec![
        Figure::new("VIP moves: the holder's API server dies", dead_server, "s").at_most(5.0),
        Figure::new("VIP moves: the holder loses power", dead_machine, "s").at_most(5.0),
    ]
}

fn longest_gap(cluster: &Cluster, unit: &str, fail: impl FnOnce(&str) -> String) -> f64 {
    let holder = vip_holder(cluster, &CONTROL_PLANES);
    let answer =
        || cluster.await_sh(WORKER, 60, "n=$(wc -l < /run/answers); sleep 1; test $(wc -l < /run/answers) -gt $n");
    cluster.sh(WORKER, &format!("systemd-run --unit {unit} bash /run/poll"));
    answer();
    fail(holder);
    // Looking for the new holder meanwhile would slow it down.
    thread::sleep(Duration::from_secs(10));
    vip_holder(cluster, &others_than(holder));
    answer();
    let answers = cluster.sh(WORKER, &format!("systemctl stop {unit}; cat /run/answers"));
    let times: Vec<f64> = answers.lines().map(|time| time.parse().unwrap()).collect();
    times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max)
}
