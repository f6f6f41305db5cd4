//! kubeadm's configuration, as values, and kubeadm itself.

use std::{net::IpAddr, process::Command};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::{file, process::Run, yaml};
use kiln_spec::{
    image::KUBERNETES_REGISTRY,
    metadata::{ClusterSettings, Settings},
    name::ProxyMode,
    net::{API_SERVER_PORT, Endpoint, Host},
    release::Contents,
    upgrade::minor,
};
use serde_json::{Value, json};

use super::{client::Api, kubelet, merge::merged, object::Data};
use crate::agent::{host::containerd, node::Node, text::joined};

pub const PATCHES: &str = "/etc/kiln/patches";
pub const ENCRYPTION_FOLDER: &str = "/etc/kubernetes/encryption";

const API_VERSION: &str = "kubeadm.k8s.io/v1beta4";

/// Runs `kubeadm WORDS --config FILE` with these documents.
pub fn run(node: &Node, words: &str, documents: &[Value]) -> Result<String> {
    file::create_dirs(PATCHES)?;
    let config = tempfile::Builder::new().prefix("kubeadm-").suffix(".yaml").tempfile_in("/etc/kiln")?;
    // kubeadm reads a file that starts with a brace as a single JSON document.
    std::fs::write(&config, format!("---\n{}\n", joined(documents, "\n---\n")))?;
    // A join waits for ever on an etcd that has gone. The step then fails, and looks again.
    Command::new("timeout")
        .arg("10m")
        .arg(node.kubeadm())
        .args(words.split(' '))
        .arg("--config")
        .arg(config.path())
        .run()
}

/// Runs a phase of `kubeadm init` for this node.
pub fn init_phase(node: &Node, phase: &str, cluster: Value) -> Result<String> {
    let documents = [init_configuration(node)?, cluster, kube_proxy_configuration(node.cluster())];
    run(node, &format!("init phase {phase}"), &documents)
}

/// Has kubeadm check the user's configuration. Anywhere else, a misspelt key would only get a warning.
pub fn validate(node: &Node, settings: &Settings) -> Result<()> {
    let cluster = &settings.cluster;
    let is_ours = cluster.kubeadm.is_empty() && cluster.kube_proxy.is_empty() && settings.node.kubelet.is_empty();
    // A node that has no address yet is checked once it has one.
    let Some(ip) = node.ip().ok().filter(|_| !is_ours) else { return Ok(()) };
    let endpoint = cluster.api_endpoint().unwrap_or(Host::Ip(ip).with_port(API_SERVER_PORT));
    let documents = [
        init_configuration(node)?,
        describe_cluster(cluster, &node.control_plane(), &endpoint)?,
        kube_proxy_configuration(cluster),
        merged(kubelet::configuration(settings), &settings.node.kubelet),
    ];
    run(node, "config validate", &documents)
        .map(drop)
        .context("the `kubeadm`, `kubelet` or `kube_proxy` settings are refused")
}

/// Keeps a control plane that was replaced from an old image out of a cluster that has moved on.
pub fn check_not_behind(node: &Node, api: &Api) -> Result<()> {
    let found: Data = api.get("/api/v1/namespaces/kube-system/configmaps/kubeadm-config")?.unwrap_or_default();
    let uploaded = yaml::parse(found.data.get("ClusterConfiguration").map_or("{}", String::as_str))?;
    let (own, cluster) = (node.control_plane().kubernetes, uploaded["kubernetesVersion"].as_str());
    ensure!(
        minor(own.as_deref()) >= minor(cluster),
        "the cluster runs Kubernetes {}, and this image has only {}\nhint: install the machine from the cluster's release",
        cluster.unwrap_or_default(),
        own.unwrap_or_default()
    );
    Ok(())
}

pub fn cluster_configuration(node: &Node) -> Result<Value> {
    describe_cluster(node.cluster(), &node.control_plane(), &node.endpoint()?)
}

fn describe_cluster(cluster: &ClusterSettings, release: &Contents, endpoint: &Endpoint) -> Result<Value> {
    let version = release.kubernetes.as_ref().context("the image has no Kubernetes")?;
    let preloaded = |short| {
        let moved = cluster.moved(kiln_spec::image::named(&release.images, short)?);
        let (repository, _, tag) = kiln_spec::image::split(&moved);
        Some((repository.to_owned(), tag.to_owned()))
    };
    let repository = preloaded("kube-apiserver").map(|(repository, _)| repository).or(cluster.image_repository.clone());
    let image = |short| {
        preloaded(short)
            .map_or(json!({}), |(repository, tag)| json!({ "imageRepository": repository, "imageTag": tag }))
    };
    let mut names = ["localhost", "127.0.0.1", "::1"].map(String::from).to_vec();
    names.extend(cluster.certificate_names.iter().map(ToString::to_string));
    // With nobody to take over, an election could only stop the controllers whenever the machine is slow.
    let is_alone = cluster.control_planes.len() == 1 && cluster.vip.is_none() && cluster.endpoint.is_none();
    let election: &[_] = if is_alone {
        &[("leader-elect", "false")]
    } else {
        &[("leader-elect-lease-duration", "30s"), ("leader-elect-renew-deadline", "25s")]
    };
    // Prometheus must reach the metrics that the annotations announce. They are served only to callers with a token.
    let everywhere = if cluster.pod_subnets[0].is_ipv4() { "0.0.0.0" } else { "::" };
    let controllers = [election, &[("bind-address", everywhere)]].concat();
    // At the default of 20 requests a second, it takes 5 s just to get its controllers their accounts.
    let manager = [&controllers[..], &[("kube-api-qps", "100"), ("kube-api-burst", "200")]].concat();
    let encryption = format!("{ENCRYPTION_FOLDER}/config.yaml");
    // Without the second, open watches would hold up each restart for 30 s.
    let server =
        arguments(&[("encryption-provider-config", &encryption), ("shutdown-watch-termination-grace-period", "2s")]);
    let ours = json!({
        "apiVersion": API_VERSION,
        "kind": "ClusterConfiguration",
        "clusterName": cluster.name,
        "kubernetesVersion": format!("v{version}"),
        "controlPlaneEndpoint": endpoint,
        "encryptionAlgorithm": "ECDSA-P256",
        "imageRepository": repository.as_deref().unwrap_or(KUBERNETES_REGISTRY),
        "networking": {
            "dnsDomain": cluster.dns_domain,
            "podSubnet": joined(&cluster.pod_subnets, ","),
            "serviceSubnet": joined(&cluster.service_subnets, ","),
        },
        "apiServer": {
            "certSANs": names,
            "extraArgs": server,
            "extraVolumes": [
                { "name": "encryption", "hostPath": ENCRYPTION_FOLDER, "mountPath": ENCRYPTION_FOLDER, "readOnly": true },
            ],
        },
        "controllerManager": { "extraArgs": arguments(&manager) },
        "scheduler": { "extraArgs": arguments(&controllers) },
        "etcd": { "local": image("etcd") },
        "dns": image("coredns"),
        "proxy": { "disabled": cluster.proxy_mode == ProxyMode::None },
    });
    Ok(merged(ours, &cluster.kubeadm))
}

pub fn arguments(pairs: &[(&str, &str)]) -> Value {
    pairs.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect()
}

pub fn kube_proxy_configuration(cluster: &ClusterSettings) -> Value {
    let mode = if cluster.proxy_mode == ProxyMode::None { ProxyMode::Iptables } else { cluster.proxy_mode };
    let ours = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": mode,
        // One configuration serves all nodes, so each node's agent sizes this table.
        "conntrack": { "maxPerCore": 0 },
        // Else every node would answer ARP for every Service's address.
        "ipvs": { "strictARP": true },
    });
    merged(ours, &cluster.kube_proxy)
}

fn init_configuration(node: &Node) -> Result<Value> {
    let mut document = node_configuration(node, "InitConfiguration");
    document["localAPIEndpoint"] = local_endpoint(node.ip()?);
    Ok(document)
}

/// `discovery` is the path of a kubeconfig with credentials, which stands in for a bootstrap token.
pub fn join_configuration(node: &Node, discovery: &str) -> Result<Value> {
    let mut document = node_configuration(node, "JoinConfiguration");
    document["discovery"] = json!({ "file": { "kubeConfigPath": discovery } });
    if node.is_control_plane() {
        document["controlPlane"] = json!({ "localAPIEndpoint": local_endpoint(node.ip()?) });
        // The agent makes these with the phases of `kubeadm init`, from this node's settings and at every boot.
        document["skipPhases"] = json!([
            "control-plane-prepare",
            "kubelet-start",
            "kubelet-wait-bootstrap",
            "control-plane-join/mark-control-plane",
            "wait-control-plane",
        ]);
    }
    Ok(document)
}

fn node_configuration(node: &Node, kind: &str) -> Value {
    json!({
        "apiVersion": API_VERSION,
        "kind": kind,
        "nodeRegistration": {
            "name": node.name(),
            "criSocket": containerd::SOCKET,
            "imagePullPolicy": "Never",
            // They take what an interrupted run has left for a fault. The agent has made checks of its own.
            "ignorePreflightErrors": ["all"],
        },
        "patches": { "directory": PATCHES },
        "timeouts": { "discovery": "1m", "etcdAPICall": "2m", "kubeletHealthCheck": "5m", "tlsBootstrap": "1m" },
    })
}

fn local_endpoint(ip: IpAddr) -> Value {
    json!({ "advertiseAddress": ip, "bindPort": API_SERVER_PORT })
}

#[cfg(test)]
mod tests {
    use kiln_spec::metadata::example;

    use super::*;

    fn described(cluster: &ClusterSettings) -> Value {
        let images =
            ["r.example/kube-apiserver:v1.33.4", "r.example/etcd:3.5.30-0", "r.example/coredns/coredns:v1.8.4"];
        let release = Contents {
            kubernetes: Some("1.33.4".into()),
            images: images.map(String::from).into(),
            ..Contents::default()
        };
        describe_cluster(cluster, &release, &cluster.api_endpoint().unwrap()).unwrap()
    }

    #[test]
    fn versions_and_images_are_the_releases_own() {
        let document = described(&example().settings.cluster);
        assert_eq!(
            (&document["kubernetesVersion"], &document["imageRepository"]),
            (&json!("v1.33.4"), &json!("r.example"))
        );
        assert_eq!(document["etcd"]["local"]["imageTag"], "3.5.30-0");
        assert_eq!(document["dns"], json!({ "imageRepository": "r.example/coredns", "imageTag": "v1.8.4" }));
    }

    #[test]
    fn a_control_plane_that_may_have_company_holds_elections() {
        let mut cluster = example().settings.cluster;
        assert_eq!(described(&cluster)["scheduler"]["extraArgs"][0]["name"], "leader-elect");
        cluster.endpoint = Some("lb.example".parse().unwrap());
        assert_eq!(described(&cluster)["scheduler"]["extraArgs"][0]["name"], "leader-elect-lease-duration");
    }
}
