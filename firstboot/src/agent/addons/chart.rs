//! Charts, as real releases of the helm in the image.

use std::{
    io::{self, Write},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::{helm::Helm, process::Run};
use kiln_spec::{
    addon::{Chart, ChartSource, ObjectId, RemoteChart},
    digest::Digest,
};
use serde::Deserialize;
use serde_saphyr::DuplicateKeyPolicy;

use super::{health, turn::Turn};
use crate::agent::{
    host::proxy,
    kube::object::{Head, Meta},
    node::Node,
    paths::ROOT_KUBECONFIG,
    state::read_if_there,
};

const HELM: &str = "/usr/bin/helm";

/// The helm layer's post-renderer starts the agent with this.
pub const KEEP_COMMAND: &str = "keep";
const PLUGINS: &str = "/usr/lib/kiln/helm-plugins";

/// Helm deletes no object that has this annotation.
const KEEP: (&str, &str) = ("helm.sh/resource-policy", "keep");

pub fn is_marked_kept(object: &Meta) -> bool {
    object.annotations.get(KEEP.0).is_some_and(|policy| policy == KEEP.1)
}

/// Returns the release's objects. Helm runs for a new bundle, and when something is missing.
pub fn install(turn: &mut Turn, chart: &Chart, timeout_seconds: u64) -> Result<Vec<ObjectId>> {
    let helm = helm(turn.node)?;
    let objects = || {
        let manifest = helm.run(&["get", "manifest", &chart.release, "--namespace", &chart.namespace], &[])?;
        object_ids(&manifest, &chart.namespace)
    };
    let digest = turn.entry().digest.hex();
    if let Some(newest) = newest_revision(turn, chart)? {
        let label = |key: &str| newest.labels.get(key).map_or("", String::as_str);
        let made = objects()?;
        if label("status") == "deployed" && label("kiln-bundle") == &digest[..32] && !lacks_any(turn, &made)? {
            return Ok(made);
        }
        turn.own(made)?;
        // A leader died here. Helm would wait for it for ever, and takes over the objects that it left.
        if label("status").starts_with("pending-") || label("status") == "uninstalling" {
            turn.api.delete(&format!("/api/v1/namespaces/{}/secrets/{}", chart.namespace, newest.name))?;
        }
    }
    let archive = match &chart.source {
        ChartSource::Archive(archive) => archive.0.clone(),
        ChartSource::Remote(remote) => fetch(turn, &helm, remote)?,
    };
    let mut arguments = helm.stage(chart, &archive)?;
    // Helm makes the CRDs in `crds/` that are missing, and keeps no note of them.
    let mut made = object_ids(&helm.run(&["show", "crds", &arguments[1]], &[])?, &chart.namespace)?;
    made.retain(|id| lacks_any(turn, std::slice::from_ref(id)).unwrap_or(false));
    turn.own(made.into_iter().chain([chart.id()]))?;
    arguments.extend([format!("--timeout={timeout_seconds}s"), format!("--labels=kiln-bundle={}", &digest[..32])]);
    helm.run(
        &["upgrade", "--install", "--reset-values", "--force-conflicts", "--post-renderer=kiln-keep"],
        &arguments,
    )?;
    objects()
}

pub fn uninstall(node: &Node, release: &ObjectId) -> Result<()> {
    helm(node)?
        .run(&["uninstall", &release.name, "--namespace", &release.namespace, "--ignore-not-found"], &[])
        .map(drop)
}

fn helm(node: &Node) -> Result<Helm> {
    ensure!(
        Path::new(HELM).exists(),
        "the image of {} has no helm\nhint: add the layer `helm` to its profile",
        node.name()
    );
    let mut variables = proxy::variables(&node.metadata.settings, &node.link());
    variables.extend(
        [("KUBECONFIG", ROOT_KUBECONFIG), ("HELM_PLUGINS", PLUGINS), ("HOME", "/root")]
            .map(|(name, value)| (name, value.to_owned())),
    );
    Helm::new(Path::new(HELM), Path::new("/run/kiln"), variables)
}

/// The Secret in which helm keeps it.
fn newest_revision(turn: &Turn, chart: &Chart) -> Result<Option<Meta>> {
    let path =
        format!("/api/v1/namespaces/{}/secrets?labelSelector=owner=helm,name={}&", chart.namespace, chart.release);
    let mut revisions = Vec::new();
    turn.api.list(&path, |Head { metadata }| {
        revisions.push(metadata);
        Ok(())
    })?;
    Ok(revisions.into_iter().max_by_key(|revision| revision.labels.get("version").and_then(|n| n.parse::<u64>().ok())))
}

fn lacks_any(turn: &mut Turn, ids: &[ObjectId]) -> Result<bool> {
    for id in ids.iter().filter(|id| !health::runs_once(id)) {
        let resource = turn.kinds.find(&id.api_version, &id.kind)?;
        if resource.map(|resource| turn.api.get::<Head>(&resource.path(id))).transpose()?.flatten().is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// From the image if it was baked in, else from its repository.
fn fetch(turn: &mut Turn, helm: &Helm, chart: &RemoteChart) -> Result<Vec<u8>> {
    let pins = &mut turn.entry().pins;
    let pinned = chart.digest.or(pins.get(&chart.to_string()).copied());
    let baked =
        read_if_there(chart.baked_path())?.filter(|baked| pinned.is_none_or(|pinned| Digest::of(baked) == pinned));
    let archive = baked.map_or_else(|| helm.pull(chart), Ok)?;
    pins.insert(chart.to_string(), chart.check_digest(&archive, pinned)?);
    Ok(archive)
}

/// The objects in helm's output. Only their names are read, since CRDs can take megabytes.
fn object_ids(yaml: &str, namespace: &str) -> Result<Vec<ObjectId>> {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Document {
        api_version: String,
        kind: String,
        metadata: Names,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Names {
        name: String,
        namespace: Option<String>,
    }
    let options =
        serde_saphyr::options! { budget: None, duplicate_keys: DuplicateKeyPolicy::FirstWins, with_snippet: false };
    let documents: Vec<Document> =
        serde_saphyr::from_multiple_with_options(yaml, options).context("cannot read what helm printed")?;
    let id = |Document { api_version, kind, metadata }| ObjectId {
        api_version,
        kind,
        namespace: metadata.namespace.filter(|own| !own.is_empty()).unwrap_or(namespace.to_owned()),
        name: metadata.name,
    };
    Ok(documents.into_iter().map(id).filter(|id| !id.name.is_empty()).collect())
}

/// Passes helm's objects on, with those that hold data marked so that helm never deletes them.
pub fn mark_data_kept() -> Result<()> {
    let (mut precious, mut plain) = (Vec::new(), Vec::new());
    let yaml = io::read_to_string(io::stdin())?;
    for document in yaml.split("\n---\n") {
        if object_ids(document, "")?.iter().any(ObjectId::holds_data) { &mut precious } else { &mut plain }
            .push(document);
    }
    // kubectl reads YAML exactly as helm does.
    let mut kubectl = Command::new("kubectl");
    kubectl.args([
        "annotate",
        "--local",
        "--overwrite",
        "--filename=-",
        "--output=yaml",
        &format!("{}={}", KEEP.0, KEEP.1),
    ]);
    let marked = if precious.is_empty() {
        String::new()
    } else {
        kubectl.run_with_input(format!("---\n{}\n", precious.join("\n---\n")).as_bytes())?
    };
    Ok(writeln!(io::stdout(), "{marked}\n---\n{}", plain.join("\n---\n"))?)
}
