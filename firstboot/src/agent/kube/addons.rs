//! What the control planes keep inside the cluster: kubeadm's configuration, kube-proxy, CoreDNS and a few roles.

use anyhow::{Context, Result};
use kiln_plumbing::{file, yaml};
use kiln_spec::{digest::Digest, metadata::Overrides, name::ProxyMode, text::Bytes};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    client::Api,
    etcd::Etcd,
    kubeadm,
    merge::merged,
    object::{Data, config_map},
    static_pods::INPUTS_ANNOTATION,
};
use crate::agent::{
    cluster::{record, vault::NAMESPACE},
    node::Node,
    paths::{RESOLV_CONF, ROOT_KUBECONFIG},
    threads::at_once,
};

const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";

/// Who installed a part, and from what. While its inputs stay the same, the user's edits to it stay too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Stamp {
    inputs: Digest,
    generation: u64,
    machine_id: String,
}

impl Stamp {
    /// Control planes can differ for a while, and must not undo each other's work.
    fn supersedes(&self, old: &Self) -> bool {
        self.inputs != old.inputs && (self.generation > old.generation || self.machine_id == old.machine_id)
    }
}

struct Part {
    name: &'static str,
    inputs: Value,
    install: fn(&Node, &Api, Digest) -> Result<()>,
}

pub fn install(node: &Node) -> Result<()> {
    let api = node.api()?;
    Etcd::at(node, node.ip()?)?.follow_address()?;
    record::open(node, &api, || Ok(()))?;
    at_once(&parts(node)?, |part| install_part(node, &api, part)).into_iter().collect()
}

/// Leaves an adopted cluster's own kube-proxy, CoreDNS and kubeadm configuration alone, until their settings change.
pub fn adopt(node: &Node, api: &Api) -> Result<()> {
    parts(node)?
        .iter()
        .filter(|part| patches(node, part.name).next().is_none())
        .try_for_each(|part| write_stamp(api, part, &stamp(node, part)))
}

/// Installs the part `name` again, in the versions that this control plane has been moved to.
pub fn refresh(node: &Node, api: &Api, name: &str) -> Result<()> {
    let part = parts(node)?.into_iter().find(|part| part.name == name).context("there is no such part")?;
    (part.install)(node, api, stamp(node, &part).inputs).with_context(|| format!("cannot install {name}"))
}

fn parts(node: &Node) -> Result<[Part; 3]> {
    let (cluster, kubeadm) = (node.cluster(), kubeadm::cluster_configuration(node)?);
    // The versions are no input: a node that boots another release must not move the whole cluster.
    let (images, endpoint) = (&cluster.image_repository, node.endpoint()?);
    let shared =
        json!([cluster.name, endpoint, cluster.certificate_names, cluster.kubeadm, kubeadm["scheduler"], images]);
    let patched = |name| json!([images, patches(node, name).collect::<Vec<_>>()]);
    Ok([
        Part { name: "kubeadm", inputs: shared, install: upload_configuration },
        Part {
            name: "kube-proxy",
            inputs: json!([
                endpoint,
                kubeadm::kube_proxy_configuration(cluster),
                kubeadm["proxy"],
                patched("kube-proxy")
            ]),
            install: install_kube_proxy,
        },
        Part {
            name: "coredns",
            inputs: json!([
                has_upstream()?,
                replicas(node),
                cluster.control_planes.len() > 1,
                cluster.kubeadm.get("dns"),
                patched("coredns"),
            ]),
            install: install_coredns,
        },
    ])
}

fn stamp(node: &Node, part: &Part) -> Stamp {
    let (inputs, generation) = (Digest::of(part.inputs.to_string()), node.metadata.settings.generation);
    Stamp { inputs, generation, machine_id: node.machine_id.clone() }
}

fn install_part(node: &Node, api: &Api, part: &Part) -> Result<()> {
    let found: Data = api.get(&format!("/api/v1/namespaces/{NAMESPACE}/configmaps/{}", part.name))?.unwrap_or_default();
    let old = found.data.get("stamp").and_then(|json| serde_json::from_str(json).ok());
    let new = stamp(node, part);
    if old.is_none_or(|old| new.supersedes(&old)) {
        (part.install)(node, api, new.inputs).with_context(|| format!("cannot install {}", part.name))?;
        write_stamp(api, part, &new)?;
    }
    Ok(())
}

fn write_stamp(api: &Api, part: &Part, stamp: &Stamp) -> Result<()> {
    api.apply(&config_map(NAMESPACE, part.name, &json!({ "stamp": json!(stamp).to_string() })))
}

/// What `kubeadm join` reads. No bootstrap token is made, and nothing lets a kubelet renew its own certificate.
fn upload_configuration(node: &Node, api: &Api, _: Digest) -> Result<()> {
    let ca = Bytes(node.metadata.kubernetes_ca.clone().into());
    let cluster = json!({ "server": format!("https://{}", node.endpoint()?), "certificate-authority-data": ca });
    let kubeconfig = json!({ "apiVersion": "v1", "kind": "Config", "clusters": [{ "name": "", "cluster": cluster }] });
    api.apply(&config_map("kube-public", "cluster-info", &json!({ "kubeconfig": kubeconfig.to_string() })))?;
    let phase = format!("upload-config all --kubeconfig {ROOT_KUBECONFIG}");
    kubeadm::init_phase(node, &phase, kubeadm::cluster_configuration(node)?).map(drop)
}

fn install_kube_proxy(node: &Node, api: &Api, inputs: Digest) -> Result<()> {
    if node.cluster().proxy_mode == ProxyMode::None {
        return api.delete(KUBE_PROXY);
    }
    apply_addon(node, api, "kube-proxy", inputs, |_| ())
}

fn install_coredns(node: &Node, api: &Api, inputs: Digest) -> Result<()> {
    apply_addon(node, api, "coredns", inputs, |object| {
        if object["kind"] == "Deployment" {
            object["spec"]["replicas"] = json!(replicas(node));
            if node.cluster().control_planes.len() > 1 {
                // Else both would start on the founder, and stay there.
                let apart =
                    json!({ "labelSelector": object["spec"]["selector"], "topologyKey": "kubernetes.io/hostname" });
                object["spec"]["template"]["spec"]["affinity"] =
                    json!({ "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [apart] } });
            }
            let probe = &mut object["spec"]["template"]["spec"]["containers"][0]["readinessProbe"];
            (probe["periodSeconds"], probe["timeoutSeconds"], probe["failureThreshold"]) =
                (json!(2), json!(5), json!(8));
        }
    })
}

fn patches<'a>(node: &'a Node, name: &'a str) -> impl Iterator<Item = &'a Overrides> {
    node.cluster().patches.iter().filter(move |patch| patch.get("metadata").is_some_and(|about| about["name"] == name))
}

/// Applies the objects that kubeadm would create, each after `edit` and the user's patches.
fn apply_addon(node: &Node, api: &Api, addon: &str, inputs: Digest, edit: impl Fn(&mut Value)) -> Result<()> {
    let cluster = kubeadm::cluster_configuration(node)?;
    let yaml = kubeadm::init_phase(node, &format!("addon {addon} --print-manifest"), cluster)?;
    let mut objects = printed_objects(&yaml)?;
    // A pod that came before its account and configuration would fail and back off.
    objects.sort_by_key(|object| object["spec"]["template"].is_object());
    for mut object in objects {
        edit(&mut object);
        let kind = object["kind"].clone();
        object = patches(node, addon).filter(|patch| patch.get("kind") == Some(&kind)).fold(object, merged);
        if let Some(text) = object["data"]["Corefile"].as_str() {
            object["data"]["Corefile"] = json!(corefile(text, has_upstream()?));
        }
        object["metadata"].as_object_mut().context("an object has no metadata")?.remove("resourceVersion");
        if object["spec"]["template"].is_object() {
            object["spec"]["template"]["metadata"]["annotations"][INPUTS_ANNOTATION] = json!(inputs.hex());
        }
        api.apply(&object)?;
    }
    Ok(())
}

/// kubeadm's own remarks come first, and its first separator may lack its line break.
fn printed_objects(printed: &str) -> Result<Vec<Value>> {
    let start = printed.find("apiVersion:").context("kubeadm printed no objects")?;
    serde_saphyr::from_multiple(&yaml::quote_hashes(&printed[start..])).context("cannot read what kubeadm printed")
}

fn has_upstream() -> Result<bool> {
    Ok(file::read_text(RESOLV_CONF)?.contains("nameserver"))
}

fn replicas(node: &Node) -> usize {
    node.metadata.settings.roster.as_ref().map_or(2, |roster| roster.nodes.len().clamp(1, 2))
}

/// kubeadm's Corefile, without what an older CoreDNS rejects, and without a forwarder where there is nobody to ask.
fn corefile(kubeadms: &str, has_upstream: bool) -> String {
    let mut lines = Vec::new();
    let mut is_skipping = false;
    for line in kubeadms.lines() {
        let (word, opens) = (line.split_whitespace().next().unwrap_or_default(), line.ends_with('{'));
        match word {
            _ if is_skipping => is_skipping = word != "}",
            "forward" if !has_upstream && line.contains("/etc/resolv.conf") => is_skipping = opens,
            "loop" if !has_upstream => {}
            "disable" => {}
            _ => lines.push(line),
        }
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    const COREFILE: &str = ".:53 {\n ready\n forward . /etc/resolv.conf {\n  max_concurrent 1000\n }\n \
                            cache 30 {\n  disable success cluster.local\n }\n loop\n reload\n}\n";

    #[test]
    fn coredns_forwards_only_where_there_is_a_real_name_server() {
        assert_eq!(corefile(COREFILE, false), ".:53 {\n ready\n cache 30 {\n }\n reload\n}\n");
        assert!(corefile(COREFILE, true).contains("max_concurrent 1000\n }\n cache 30 {\n }\n loop\n"));
    }

    #[test]
    fn the_first_object_that_kubeadm_prints_is_not_lost() {
        let objects = printed_objects("[patches] Reading\n---apiVersion: a\n---\napiVersion: b\n").unwrap();
        assert_eq!(objects, [json!({ "apiVersion": "a" }), json!({ "apiVersion": "b" })]);
    }

    #[test]
    fn a_control_plane_with_older_settings_does_not_undo_anothers_work() {
        let stamp = |inputs: &str, generation, by: &str| Stamp {
            inputs: Digest::of(inputs),
            generation,
            machine_id: by.into(),
        };
        let old = stamp("a", 2, "first");
        assert!(stamp("b", 3, "second").supersedes(&old) && stamp("b", 1, "first").supersedes(&old));
        assert!(!stamp("b", 2, "second").supersedes(&old) && !stamp("a", 3, "first").supersedes(&old));
    }
}
