//! The kubelet. Its whole configuration is made anew at each boot, so none of it outlives a release.

use std::{
    fs,
    net::{IpAddr, TcpStream},
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::{
    file,
    pki::{self, Claim, NewKey},
};
use kiln_spec::{
    api::{KubeletCertificates, KubeletRequest, Request},
    metadata::Settings,
    status::Standing,
};
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};

use super::{
    CA_PATH,
    client::{Api, LOOPBACK},
    marks,
    merge::{merge, merged},
};
use crate::agent::{
    cluster::{
        admission::{self, CERTIFICATE_LIFE},
        peers,
    },
    host::{
        containerd,
        systemd::{self, Service},
    },
    node::Node,
    paths::{CLIENT, MANIFESTS, RESOLV_CONF, SERVING},
    state::put,
    text::joined,
};

pub const UNIT: &str = "kubelet.service";
pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

const CONFIG: &str = "/etc/kiln/kubelet.json";
const HEALTH_PORT: u16 = 10248;

const RENEW_WITH: Duration = Duration::days(5);

pub fn service(node: &Node) -> Result<Service> {
    let mut config = configuration(&node.metadata.settings);
    merge(&mut config, "", &node.platform.kubelet_overrides());
    let config = merged(config, &node.settings().kubelet);
    // They count only when the Node is created, so a change in them is no reason for a restart.
    let mut written = config.clone();
    written["registerWithTaints"] = json!(marks::taints(&node.settings().into(), node.cluster().schedulable));
    put(CONFIG, 0o600, serde_json::to_string_pretty(&written)?)?;
    file::create_dirs(MANIFESTS)?;
    let arguments = arguments(node.name().as_str(), &node.link().addresses);
    let files = vec![
        ("/etc/kiln/kubelet.env", 0o644, systemd::environment([("KUBELET_ARGS", arguments.as_str())])),
        ("/run/kiln/kubelet.json", 0o600, config.to_string()),
        (KUBECONFIG, 0o600, kubeconfig(&node.api()?, node.name().as_str(), CLIENT)),
    ];
    Ok(Service { unit: UNIT, files })
}

/// Only flags that have no key in the configuration file: Kubernetes drops the others over time.
fn arguments(name: &str, addresses: &[IpAddr]) -> String {
    format!(
        "--config={CONFIG} --kubeconfig={KUBECONFIG} --hostname-override={name} --node-ip={}",
        joined(addresses, ",")
    )
}

pub fn configuration(settings: &Settings) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": if settings.cluster.pod_subnets.iter().all(|subnet| subnet.is_ipv4()) { "0.0.0.0" } else { "::" },
        "authentication": { "anonymous": { "enabled": false }, "webhook": { "enabled": true }, "x509": { "clientCAFile": CA_PATH } },
        "authorization": { "mode": "Webhook" },
        "cgroupDriver": "systemd",
        "clusterDNS": [settings.cluster.service_subnets[0].nth(10)],
        "clusterDomain": settings.cluster.dns_domain,
        "containerRuntimeEndpoint": containerd::SOCKET,
        "resolvConf": RESOLV_CONF,
        "rotateCertificates": false,
        "staticPodPath": MANIFESTS,
        "tlsCertFile": SERVING,
        "tlsPrivateKeyFile": SERVING,
    })
}

/// `credential` is the path of a certificate with its key.
pub fn kubeconfig(api: &Api, user: &str, credential: &str) -> String {
    let server = format!("https://{}", api.endpoint);
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "kiln", "cluster": { "server": server, "certificate-authority": CA_PATH } }],
        "users": [{ "name": user, "user": { "client-certificate": credential, "client-key": credential } }],
        "contexts": [{ "name": "kiln", "context": { "cluster": "kiln", "user": user } }],
        "current-context": "kiln",
    });
    config.to_string()
}

/// Gets the kubelet's certificates, or renews them. A renewal that fails is only noted while the old ones still serve.
pub fn certify(node: &Node) -> Result<()> {
    let addresses = node.link().addresses;
    let serves_for = |path: &str| -> Option<Duration> {
        let pem = fs::read_to_string(path).ok()?;
        let hosts = Claim::read(&pem).ok()?.hosts;
        let fits = path == CLIENT || addresses.iter().all(|ip| hosts.contains(&ip.to_string()));
        let left = pki::validity(&pem).ok()?.end - OffsetDateTime::now_utc();
        Some(if fits { left } else { left.min(Duration::SECOND) })
    };
    let left = serves_for(CLIENT).min(serves_for(SERVING)).unwrap_or_default();
    let is_joining = !node.is_control_plane() && node.standing() != Standing::Member;
    // More than a whole life is left if the clock was ahead.
    if !is_joining && left > RENEW_WITH && left < CERTIFICATE_LIFE + Duration::DAY {
        return Ok(());
    }
    let renewed = renew(node, addresses, is_joining);
    if is_joining || !left.is_positive() {
        // It would take minutes to drop the connections that it made with the old certificate.
        return renewed.and_then(|()| systemd::stop(UNIT));
    }
    node.progress.note("renewing the kubelet's certificates", renewed);
    Ok(())
}

fn renew(node: &Node, addresses: Vec<IpAddr>, is_joining: bool) -> Result<()> {
    let key = NewKey::generate()?;
    let joining_as = is_joining.then(|| node.machine_id.clone());
    let KubeletCertificates { client, serving } = if node.is_control_plane() {
        admission::sign(node, node.name(), &addresses, &key.public)?
    } else {
        peers::ask(
            node,
            &Request::KubeletCertificates(KubeletRequest { public_key: key.public, addresses, joining_as }),
        )?
    };
    put(CA_PATH, 0o644, &node.metadata.kubernetes_ca)?;
    file::write(SERVING, 0o600, serving + &key.private.0)?;
    file::write(CLIENT, 0o600, client + &key.private.0)?;
    node.clients.forget_kubelet();
    Ok(())
}

/// Stops the kubelet and every container.
pub fn halt(node: &Node) -> Result<()> {
    systemd::stop(UNIT)?;
    containerd::kill_containers().with_context(|| format!("cannot stop Kubernetes on {}", node.name()))
}

pub fn wait_until_ready(node: &Node) -> Result<()> {
    node.nodes.refresh(node);
    node.until(|| check_ready(node, &node.api()?.with_patience(10)))
}

/// Fails unless the Node is Ready, by this boot's kubelet.
pub fn check_ready(node: &Node, api: &Api) -> Result<()> {
    // The Node stays Ready for most of a minute after its kubelet has died.
    let port = node.settings().kubelet.get("healthzPort").and_then(|port| port.as_u64()?.try_into().ok());
    let runs = port == Some(0) || TcpStream::connect((LOOPBACK, port.unwrap_or(HEALTH_PORT))).is_ok();
    ensure!(runs, "the kubelet does not run\nhint: `kiln logs {} --unit kubelet`", node.name());
    let object = api.node(node.name().as_str())?.context("the kubelet has not registered the Node")?;
    ensure!(object.status.node_info.boot_id == node.boot_id, "the kubelet has not reported since this boot");
    let ready = object.ready().context("the kubelet has not reported")?;
    ensure!(ready.status == "True", "the Node is not Ready: {}", ready.message);
    Ok(())
}

#[cfg(test)]
mod tests {
    use kiln_spec::metadata::example;

    use super::*;

    #[test]
    fn the_kubelet_gets_no_flag_that_a_release_could_drop_and_no_label_that_could_stop_it() {
        let arguments = arguments("cp-1", &[[192, 0, 2, 11].into()]);
        let flags: Vec<&str> = arguments.split(' ').filter_map(|flag| flag.split('=').next()).collect();
        assert_eq!(flags, ["--config", "--kubeconfig", "--hostname-override", "--node-ip"]);
        assert!(arguments.ends_with("--node-ip=192.0.2.11"));
    }

    #[test]
    fn the_kubelet_cannot_renew_its_own_certificate() {
        let config = configuration(&example().settings);
        assert_eq!((&config["rotateCertificates"], &config["clusterDNS"]), (&json!(false), &json!(["10.96.0.10"])));
    }
}
