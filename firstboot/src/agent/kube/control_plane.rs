//! A control plane's certificates and static pods, made by kubeadm and mended when they are not whole.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::{file, pki, yaml};
use kiln_spec::{digest::Digest, metadata::ClusterKeys};
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};

use super::{
    CA_PATH,
    client::{Api, status_of},
    etcd,
    kubeadm::{self, ENCRYPTION_FOLDER},
    kubelet,
    merge::merge,
    static_pods::{INPUTS_ANNOTATION, rewrite, write_patch},
};
use crate::agent::{
    host::systemd,
    node::Node,
    paths::{MANIFESTS, ROOT_KUBECONFIG},
    progress::say,
    state::{Product, put, remove_if_there},
    threads::at_once,
};

const FOLDER: &str = "/etc/kubernetes";

/// Each with the port of its metrics.
const COMPONENTS: [(&str, u16); 3] =
    [("kube-apiserver", 6443), ("kube-controller-manager", 10257), ("kube-scheduler", 10259)];

const LEAVES: [&str; 7] = [
    "apiserver",
    "apiserver-etcd-client",
    "apiserver-kubelet-client",
    "front-proxy-client",
    "etcd/healthcheck-client",
    "etcd/peer",
    "etcd/server",
];

/// Writes the shared keys, and has kubeadm make or renew this node's certificates and kubeconfigs.
pub fn certify(node: &Node) -> Result<()> {
    write_shared_keys(node)?;
    let (product, cluster) = certificates(node)?;
    let place = node.cluster().control_planes.iter().position(|listed| listed.name == *node.name());
    let validity = || pki::validity(&file::read_text(format!("{FOLDER}/pki/apiserver.crt"))?);
    if !product.is_current(&node.state) || is_due(&validity()?, OffsetDateTime::now_utc(), place.unwrap_or(0)) {
        say("making the control plane's certificates");
        product.remove()?;
        let unwanted =
            || ["kubelet", "super-admin"].iter().try_for_each(|name| remove_if_there(format!("{FOLDER}/{name}.conf")));
        unwanted()?;
        let phase = |phase: &&str| kubeadm::init_phase(node, phase, cluster.clone()).map(drop);
        at_once(&["certs all", "kubeconfig all"], phase).into_iter().collect::<Result<()>>()?;
        unwanted()?;
        product.seal(&node.state)?;
    }
    let mut root = yaml::parse(&file::read_text(format!("{FOLDER}/admin.conf"))?)?;
    let server = root.pointer_mut("/clusters/0/cluster/server").context("admin.conf names no server")?;
    *server = json!(format!("https://{}", node.api()?.endpoint));
    put(ROOT_KUBECONFIG, 0o600, serde_json::to_string_pretty(&root)?)?;
    kubelet::certify(node)
}

/// Renewal restarts the control plane's pods, so each control plane has its own moment for it.
fn is_due(validity: &Range<OffsetDateTime>, now: OffsetDateTime, place: usize) -> bool {
    let life: Duration = validity.end - validity.start;
    let stagger = life / 100 * u8::try_from(place % 10).unwrap_or(0);
    !(validity.start..validity.start + life * 2 / 3 + stagger).contains(&now)
}

fn certificates(node: &Node) -> Result<(Product, Value)> {
    let mut cluster = kubeadm::cluster_configuration(node)?;
    let own = node.cluster().control_planes.iter().filter(|listed| listed.name == *node.name());
    let hosts: Vec<String> = own.filter_map(|listed| Some(listed.host.as_ref()?.to_string())).collect();
    merge(&mut cluster, "", &json!({ "apiServer": { "certSANs": hosts } }));
    let parts = [
        "/apiServer/certSANs",
        "/etcd/local/serverCertSANs",
        "/etcd/local/peerCertSANs",
        "/certificateValidityPeriod",
        "/clusterName",
        "/controlPlaneEndpoint",
        "/encryptionAlgorithm",
        "/networking",
    ];
    let inputs = json!([parts.map(|part| cluster.pointer(part)), node.name(), node.ip()?, node.metadata.kubernetes_ca]);
    let pairs = LEAVES.iter().flat_map(|leaf| ["crt", "key"].map(|kind| format!("{FOLDER}/pki/{leaf}.{kind}")));
    let kubeconfigs = ["admin", "controller-manager", "scheduler"].map(|name| format!("{FOLDER}/{name}.conf"));
    let files = pairs.chain(kubeconfigs).map(PathBuf::from).collect();
    Ok((Product { name: "certificates", inputs: inputs.to_string(), files }, cluster))
}

fn write_shared_keys(node: &Node) -> Result<()> {
    let keys = node.keys()?;
    put(CA_PATH, 0o644, &node.metadata.kubernetes_ca)?;
    let files = [
        ("ca.key", 0o600, &keys.kubernetes_ca_key.0),
        ("etcd/ca.crt", 0o644, &keys.etcd_ca.certificate),
        ("etcd/ca.key", 0o600, &keys.etcd_ca.key.0),
        ("front-proxy-ca.crt", 0o644, &keys.front_proxy_ca.certificate),
        ("front-proxy-ca.key", 0o600, &keys.front_proxy_ca.key.0),
        ("sa.key", 0o600, &keys.service_account_key.0),
        ("sa.pub", 0o644, &keys.service_account_public_key),
    ];
    for (name, mode, text) in files {
        put(format!("{FOLDER}/pki/{name}"), mode, text)?;
    }
    put(format!("{ENCRYPTION_FOLDER}/config.yaml"), 0o600, encryption(keys, node.cluster().encrypt_secrets)).map(drop)
}

/// The first provider writes, and all of them read.
fn encryption(keys: &ClusterKeys, encrypts: bool) -> String {
    let mut providers = [
        json!({ "secretbox": { "keys": [{ "name": "kiln", "secret": keys.encryption_key }] } }),
        json!({ "identity": {} }),
    ];
    if !encrypts {
        providers.reverse();
    }
    let ours = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{ "resources": ["secrets"], "providers": providers }],
    });
    keys.encryption_config.as_ref().map_or_else(|| ours.to_string(), |theirs| theirs.0.clone())
}

/// Leaves the API server, the controller manager and the scheduler running as the settings say.
pub fn start(node: &Node) -> Result<()> {
    let cluster = kubeadm::cluster_configuration(node)?;
    let encryption = encryption(node.keys()?, node.cluster().encrypt_secrets);
    // They read their kubeconfigs and the encryption keys only at start. This annotation restarts them.
    let inputs =
        Digest::of(json!([without_other_images(&cluster), certificates(node)?.0.digest()?, encryption]).to_string())
            .hex();
    for (component, port) in COMPONENTS {
        write_patch(component, port, Some(&inputs))?;
    }
    let api = node.api()?.with_patience(10);
    let [server, manager, scheduler] = COMPONENTS.map(|(component, _)| component);
    let manifest = |component: &str| Path::new(MANIFESTS).join(format!("{component}.yaml"));
    let was_running = systemd::is_active(kubelet::UNIT) && manifest(server).exists();
    let run = |component: &'static str, until: fn(&Node, &Api) -> Result<()>| {
        let product = Product { name: component, inputs: inputs.clone(), files: vec![manifest(component)] };
        if !product.is_current(&node.state) {
            let phase = component.replace("kube-", "control-plane ");
            rewrite(&product, || kubeadm::init_phase(node, &phase, cluster.clone()))?;
            product.seal(&node.state)?;
        }
        kubelet::service(node)?.run()?;
        node.until(|| {
            until(node, &api)?;
            if was_running { check_restarted(node, &api, component, &inputs) } else { Ok(()) }
        })
    };
    // They would only starve an API server that is starting, and then back off for having missed it.
    if !was_running {
        [manager, scheduler].map(manifest).iter().try_for_each(remove_if_there)?;
    }
    // The controller manager takes about as long to start as an API server that answers takes to be ready.
    run(server, check_answering)?;
    run(manager, check_serving)?;
    show_static_pods(node, &api)?;
    run(scheduler, check_serving)
}

/// A new etcd or CoreDNS is no reason to restart the servers.
fn without_other_images(cluster: &Value) -> Value {
    let mut cluster = cluster.clone();
    for part in ["/etcd/local", "/dns"] {
        if let Some(Value::Object(part)) = cluster.pointer_mut(part) {
            part.retain(|key, _| !key.starts_with("image"));
        }
    }
    cluster
}

/// Fails unless each static pod is ready, in the image that its manifest names.
pub fn check_pods(node: &Node) -> Result<()> {
    let api = node.api()?.with_patience(10);
    for component in COMPONENTS.map(|(component, _)| component).into_iter().chain(["etcd"]) {
        let wanted = yaml::parse(&file::read_text(format!("{MANIFESTS}/{component}.yaml"))?)?;
        let (pod, image) = (mirror_pod(node, &api, component)?, "/spec/containers/0/image");
        check_ready(node, component, &pod, pod.pointer(image) == wanted.pointer(image))?;
    }
    Ok(())
}

fn check_answering(node: &Node, api: &Api) -> Result<()> {
    api.check_ready().or_else(|error| if status_of(&error).is_some() { Ok(()) } else { explain(node, error) })
}

fn check_serving(node: &Node, api: &Api) -> Result<()> {
    api.check_ready().or_else(|error| explain(node, error))
}

fn explain(node: &Node, unready: anyhow::Error) -> Result<()> {
    etcd::check_health(node, node.ip()?).context("etcd is not healthy")?;
    Err(unready.context("the API server is not ready"))
}

/// A kubelet that tried to show its static pods too early tries again only after a minute, and until then the next
/// control plane's kubeadm cannot find etcd.
fn show_static_pods(node: &Node, api: &Api) -> Result<()> {
    if mirror_pod(node, api, "etcd")?.is_null() {
        systemd::stop(kubelet::UNIT)?;
        kubelet::service(node)?.run()?;
    }
    Ok(())
}

fn mirror_pod(node: &Node, api: &Api, component: &str) -> Result<Value> {
    Ok(api.get(&format!("/api/v1/namespaces/kube-system/pods/{component}-{}", node.name()))?.unwrap_or_default())
}

fn check_restarted(node: &Node, api: &Api, component: &str, inputs: &str) -> Result<()> {
    let pod = mirror_pod(node, api, component)?;
    check_ready(node, component, &pod, pod["metadata"]["annotations"][INPUTS_ANNOTATION] == inputs)
}

fn check_ready(node: &Node, component: &str, pod: &Value, is_new: bool) -> Result<()> {
    let is_ready = pod["status"]["containerStatuses"][0]["ready"] == true;
    ensure!(is_new && is_ready, "{component} is not ready\nhint: `kiln logs {} --container {component}`", node.name());
    Ok(())
}

#[cfg(test)]
mod tests {
    use kiln_spec::metadata::example;

    use super::*;

    #[test]
    fn certificates_are_renewed_in_good_time_after_a_long_power_off_and_after_a_wrong_clock() {
        let day = |days| OffsetDateTime::UNIX_EPOCH + Duration::days(days);
        let due = |now, place| is_due(&(day(100)..day(465)), day(now), place);
        assert_eq!([99, 100, 340, 345, 500].map(|now| due(now, 0)), [true, false, false, true, true]);
        assert!(!due(345, 1), "two control planes restart together");
    }

    #[test]
    fn secrets_stay_readable_whether_or_not_new_ones_are_encrypted() {
        let providers = |encrypts| {
            let config: Value = serde_json::from_str(&encryption(&example().keys.unwrap(), encrypts)).unwrap();
            [0, 1].map(|index| {
                config["resources"][0]["providers"][index].as_object().unwrap().keys().next().cloned().unwrap()
            })
        };
        assert_eq!(
            (providers(true), providers(false)),
            (["secretbox", "identity"].map(String::from), ["identity", "secretbox"].map(String::from))
        );
    }
}
