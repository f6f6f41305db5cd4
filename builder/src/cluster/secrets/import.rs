//! Takes over the keys of a cluster that kubeadm made.

use std::path::Path;

use anyhow::{Result, ensure};
use kiln_plumbing::{pki, yaml};
use kiln_spec::net::Subnet;
use time::OffsetDateTime;

use super::{PKI, Pki, Secrets, create, read};
use crate::{
    cluster::{Cluster, Paths},
    progress,
};

/// `from` is a copy of a control plane's `/etc/kubernetes`, or of the `pki` in it.
pub fn import(paths: &Paths, cluster: &Cluster, from: &Path, encryption_config: Option<&Path>) -> Result<Secrets> {
    let folder = if from.join(PKI).is_dir() { from.join(PKI) } else { from.to_owned() };
    for name in [
        "ca.crt",
        "ca.key",
        "etcd/ca.crt",
        "etcd/ca.key",
        "front-proxy-ca.crt",
        "front-proxy-ca.key",
        "sa.key",
        "sa.pub",
    ] {
        ensure!(
            folder.join(name).exists(),
            "{} is missing\nhint: name a copy of a control plane's /etc/kubernetes. A cluster with an external CA or \
             an external etcd cannot be adopted",
            folder.join(name).display()
        );
    }
    let pki = Pki::read(&folder)?;
    for (name, ca) in [("ca.crt", &pki.ca), ("etcd/ca.crt", &pki.etcd_ca), ("front-proxy-ca.crt", &pki.front_proxy_ca)]
    {
        let end = pki::validity(&ca.certificate)?.end;
        ensure!(OffsetDateTime::now_utc() < end, "{} expired on {}", folder.join(name).display(), end.date());
    }
    ensure!(
        cluster.control_plane.endpoint.is_some(),
        "{} has no `endpoint`, so its nodes could not find the cluster\nhint: in `[control_plane]`, set `endpoint` to \
         the cluster's `controlPlaneEndpoint`",
        paths.file.display()
    );
    let encryption_config = encryption_config.map(read_encryption_config).transpose()?;
    let manifests = folder.join("../manifests");
    if manifests.join("kube-apiserver.yaml").exists() {
        check_fit(cluster, &manifests, encryption_config.is_some())?;
    } else {
        progress::warn(format_args!(
            "there are no manifests beside {}, so see for yourself that `[network]` has the cluster's subnets and \
             domain, and that `--encryption-config` is given if it encrypts Secrets",
            folder.display()
        ));
    }
    create(paths, cluster, &pki, true, encryption_config.as_deref())
}

fn read_encryption_config(path: &Path) -> Result<String> {
    let text = read(path)?;
    let is_config = yaml::parse(&text).is_ok_and(|config| config["kind"] == "EncryptionConfiguration");
    ensure!(is_config, "{} is not an EncryptionConfiguration", path.display());
    Ok(text)
}

/// Control planes that disagree on these would hand out clashing addresses, or fail to read Secrets.
fn check_fit(cluster: &Cluster, manifests: &Path, has_encryption_config: bool) -> Result<()> {
    let flag = |component: &str, name: &str| -> Result<Option<String>> {
        let path = manifests.join(component).with_extension("yaml");
        let pod = yaml::parse(&read(&path)?).map_err(|error| anyhow::anyhow!("{}: {error}", path.display()))?;
        let words = pod["spec"]["containers"][0]["command"].as_array().into_iter().flatten();
        Ok(words.filter_map(|word| Some(word.as_str()?.strip_prefix(name)?.strip_prefix('=')?.to_owned())).next_back())
    };
    let network = &cluster.network;
    for (key, ours, theirs) in [
        ("service_subnet", &network.service_subnets, flag("kube-apiserver", "--service-cluster-ip-range")?),
        ("pod_subnet", &network.pod_subnets, flag("kube-controller-manager", "--cluster-cidr")?),
    ] {
        let Some(theirs) = theirs else { continue };
        let same =
            theirs.split(',').map(str::parse).collect::<Result<Vec<Subnet>>>().is_ok_and(|theirs| theirs == *ours);
        ensure!(
            same,
            "the cluster has another `{key}` than the file\nhint: in `[network]`, set `{key} = \"{theirs}\"`"
        );
    }
    if let Some(issuer) = flag("kube-apiserver", "--service-account-issuer")?
        && let Some(domain) = issuer.strip_prefix("https://kubernetes.default.svc.")
    {
        let same = domain == network.dns_domain.as_str();
        ensure!(
            same,
            "the cluster has another `dns_domain` than the file\nhint: in `[network]`, set `dns_domain = \"{domain}\"`"
        );
    }
    if let Some(config) = flag("kube-apiserver", "--encryption-provider-config")? {
        ensure!(
            has_encryption_config,
            "the cluster encrypts its Secrets\nhint: give a copy of {config} with `--encryption-config`"
        );
    }
    Ok(())
}
