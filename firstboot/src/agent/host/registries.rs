//! Where containerd pulls from, whom it trusts, and how it logs in.

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::Result;
use kiln_spec::metadata::Registry;
use serde_json::json;

use crate::agent::{
    node::Node,
    state::{put, remove_if_there},
};

pub const CRI: &str = "io.containerd.grpc.v1.cri";

pub const HOSTS: &str = "/etc/containerd/certs.d";

/// Tells our folders from those that a layer or the user's `files` put there.
const MARK: &str = "# Written by kiln-node.\n";

type Registries = BTreeMap<String, Registry>;

/// Writes each registry's folder, and returns the passwords, which only containerd's main file can hold.
pub fn configure(node: &Node) -> Result<String> {
    let registries = &node.settings().registries;
    for path in fs::read_dir(HOSTS).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let is_ours = fs::read_to_string(path.join("hosts.toml")).is_ok_and(|text| text.starts_with(MARK));
        if is_ours && !registries.keys().any(|host| folder(host) == path) {
            remove_if_there(path)?;
        }
    }
    let mut passwords = Vec::new();
    for (host, Registry { login, .. }) in registries {
        let client = login.client.as_ref().map(|(certificate, key)| format!("{certificate}\n{}", key.0));
        for (name, pem) in [("ca.pem", &login.ca), ("client.pem", &client)] {
            let path = folder(host).join(name);
            pem.as_ref().map_or_else(|| remove_if_there(&path), |pem| put(&path, 0o600, pem).map(drop))?;
        }
        put(folder(host).join("hosts.toml"), 0o644, hosts_file(host, registries))?;
        passwords.extend(login.basic.iter().map(|(username, password)| {
            let server = json!(if host == "docker.io" { "registry-1.docker.io" } else { host });
            format!(
                "\n[plugins.\"{CRI}\".registry.configs.{server}.auth]\nusername = {}\npassword = {}\n",
                json!(username),
                json!(password)
            )
        }));
    }
    Ok(passwords.concat())
}

fn folder(host: &str) -> PathBuf {
    [HOSTS, if host == "*" { "_default" } else { host }].iter().collect()
}

fn hosts_file(host: &str, registries: &Registries) -> String {
    let own = &registries[host];
    let server =
        if own.login.plain_http { format!("server = {}\n", json!(format!("http://{host}"))) } else { String::new() };
    let mirror = |url: &String| {
        let place = url.split_once("://").map_or(&**url, |(_, place)| place);
        let (host, path) = place.split_once('/').unwrap_or((place, ""));
        // Otherwise containerd adds `/v2` at the end.
        let is_whole = path.starts_with("v2/");
        let tls = trust(host, registries);
        format!("\n[host.{}]\ncapabilities = [\"pull\", \"resolve\"]\noverride_path = {is_whole}\n{tls}", json!(url))
    };
    format!("{MARK}{server}{}\n[host]\n{}", trust(host, registries), own.mirrors.iter().map(mirror).collect::<String>())
}

fn trust(host: &str, registries: &Registries) -> String {
    let Some(Registry { login, .. }) = registries.get(host) else { return String::new() };
    let file = |key: &str| format!("{key} = {}\n", json!(folder(host).join(format!("{key}.pem"))));
    let lines = [
        login.ca.as_ref().map(|_| file("ca")),
        login.client.as_ref().map(|_| file("client")),
        login.insecure_skip_tls_verify.then(|| "skip_verify = true\n".to_owned()),
    ];
    lines.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_is_trusted_as_its_own_host_is() {
        let registries = json!({
            "*": { "mirrors": ["https://m.example:5000/v2/hub", "https://n.example"] },
            "m.example:5000": { "login": { "ca": "pem" } },
        });
        let text = hosts_file("*", &serde_json::from_value(registries).unwrap());
        assert!(text.contains("override_path = true\nca = \"/etc/containerd/certs.d/m.example:5000/ca.pem\"\n"));
        assert!(text.ends_with("override_path = false\n") && !text.contains("skip_verify"));
    }
}
