//! containerd's configuration. Its own `imports` would replace whole sections, so layers' settings are merged here.

use std::fs;

use anyhow::{Context, Result};
use kiln_plumbing::file;
use kiln_spec::release::CONTAINERD_SETTINGS;
use serde_json::{Value, json};

use super::registries::{CRI, HOSTS};
use crate::agent::kube::merge::merge;

/// In version 2, which containerd 1.7 and 2 both read.
pub fn text(pause: Option<String>, restrict_oom_score: bool, of_layers: &[Value]) -> String {
    let mut cri = json!({
        "restrict_oom_score_adj": restrict_oom_score,
        "image_pull_with_sync_fs": true,
        "cni": { "bin_dir": "/opt/cni/bin", "conf_dir": "/etc/cni/net.d" },
        "registry": { "config_path": HOSTS },
        "containerd": {
            "runtimes": { "runc": { "runtime_type": "io.containerd.runc.v2", "options": { "SystemdCgroup": true } } },
        },
    });
    if let Some(pause) = pause {
        cri["sandbox_image"] = pause.into();
    }
    let mut config = json!({ "version": 2, "plugins": { CRI: cri } });
    for settings in of_layers {
        merge(&mut config, "", settings);
    }
    table("", &config)
}

/// In the order of the layers' names.
pub fn of_layers() -> Result<Vec<Value>> {
    let mut paths: Vec<_> =
        fs::read_dir(CONTAINERD_SETTINGS).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
        .iter()
        .map(|path| serde_json::from_slice(&file::read(path)?).with_context(|| path.display().to_string()))
        .collect()
}

/// As TOML. `path` is empty, or ends in a dot.
fn table(path: &str, value: &Value) -> String {
    let (mut plain, mut tables) = (Vec::new(), Vec::new());
    for (key, value) in value.as_object().into_iter().flatten() {
        let key = quoted(key);
        if value.is_object() {
            tables.push(format!("\n[{path}{key}]\n{}", table(&format!("{path}{key}."), value)));
        } else {
            plain.push(format!("{key} = {}\n", inline(value)));
        }
    }
    plain.concat() + &tables.concat()
}

fn inline(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(inline).collect::<Vec<_>>().join(", ")),
        Value::Object(table) => {
            let pairs: Vec<String> =
                table.iter().map(|(key, value)| format!("{} = {}", quoted(key), inline(value))).collect();
            format!("{{{}}}", pairs.join(", "))
        }
        plain => plain.to_string(),
    }
}

fn quoted(key: &str) -> String {
    let is_bare = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_bare { key.to_owned() } else { json!(key).to_string() }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_layers_runtime_stands_beside_ours() {
        let cri = "io.containerd.grpc.v1.cri";
        let layer =
            json!({ "plugins": { cri: { "containerd": { "runtimes": { "nvidia": { "runtime_type": "x" } } } } } });
        let config: Value = toml::from_str(&text(Some("mirror:5000/pause:1".into()), false, &[layer])).unwrap();
        let (cri, runtimes) = (&config["plugins"][cri], &config["plugins"][cri]["containerd"]["runtimes"]);
        let found =
            [&cri["sandbox_image"], &runtimes["nvidia"]["runtime_type"], &runtimes["runc"]["options"]["SystemdCgroup"]];
        assert_eq!(json!(found), json!(["mirror:5000/pause:1", "x", true]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn a_table_reads_back_as_it_was(key in "[ -~\né]{0,6}", word in "[ -~\n\té]{0,12}", number: i64) {
            let value = json!({ &key: { &word: [{ &key: number }, word], "inner table": { "on": true } }, "plain one": word });
            prop_assert_eq!(toml::from_str::<Value>(&table("", &value)).unwrap(), value);
        }
    }
}
