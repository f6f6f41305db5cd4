//! The container images that an addon runs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use kiln_plumbing::yaml::quote_hashes;
use kiln_spec::addon::Bundle;
use oci_spec::distribution::Reference;
use serde_json::Value;

use super::{Addon, keys::Image};

const CONTAINER_LISTS: [&str; 3] = ["containers", "initContainers", "ephemeralContainers"];

#[derive(Default)]
pub struct Found {
    pub names: BTreeSet<String>,
    /// The kubelet asks a registry for these even if it has them.
    pub always_pulled: BTreeSet<String>,
}

impl Found {
    pub fn add_manifests(&mut self, bundle: &Bundle) -> Result<()> {
        for object in bundle.files.iter().flat_map(|file| &file.objects) {
            self.add_object(&serde_json::from_str(&object.json.0)?);
        }
        Ok(())
    }

    /// What `helm template` printed.
    pub fn add_yaml(&mut self, yaml: &str) -> Result<()> {
        let options =
            serde_saphyr::options! { budget: None, duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
        let objects: Vec<Value> = serde_saphyr::from_multiple_with_options(&quote_hashes(yaml), options)
            .context("cannot read what helm printed")?;
        for object in &objects {
            self.add_object(object);
        }
        Ok(())
    }

    fn add_object(&mut self, object: &Value) {
        if !["ConfigMap", "CustomResourceDefinition", "Secret"].iter().any(|kind| object["kind"] == *kind) {
            self.search(object, false);
        }
    }

    fn search(&mut self, value: &Value, is_container: bool) {
        // In a custom resource, `image` may mean anything.
        let is_full = |name: &str| {
            name.parse::<Reference>().is_ok() && name.split_once('/').is_some_and(|(_, path)| path.contains(':'))
        };
        if let Some(name) = value["image"].as_str().filter(|name| is_container || is_full(name)) {
            self.names.insert(name.to_owned());
            let is_latest =
                name.parse::<Reference>().is_ok_and(|name| name.digest().is_none() && name.tag() == Some("latest"));
            if value["imagePullPolicy"].as_str().map_or(is_latest, |policy| policy == "Always") {
                self.always_pulled.insert(name.to_owned());
            }
        }
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.search(item, is_container)),
            Value::Object(table) => {
                table.iter().for_each(|(key, inner)| self.search(inner, CONTAINER_LISTS.contains(&key.as_str())));
            }
            _ => {}
        }
    }
}

impl Addon {
    /// Those under its `image` keys, with the whole path of each archive.
    pub fn named_images(&self) -> Result<Vec<Image>> {
        let mut images = Vec::new();
        for (keys, folder) in self.files().rev() {
            for image in &keys.image {
                let name = image.name.trim().to_owned();
                ensure!(name.parse::<Reference>().is_ok(), "`{name}` is not the name of a container image");
                let archive = image.archive.as_ref().map(|path| std::path::absolute(folder.show(path))).transpose()?;
                images.push(Image { name, archive: archive.map(|path| path.to_string_lossy().into_owned()), ..*image });
            }
        }
        Ok(images)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_found_in_pods_and_where_a_custom_resource_clearly_names_one() {
        let mut found = Found::default();
        let yaml = "kind: CronJob\nspec: {a: {initContainers: [{image: busybox}], containers: [{image: 'a/b:1', env: [{image: c}]}]}}\n---\n\
                    kind: Database\nspec: {image: 'r.example/db:2', disk: {image: ubuntu}}\n---\n\
                    kind: ConfigMap\ndata: {image: 'r.example/note:1'}\n";
        found.add_yaml(yaml).unwrap();
        assert_eq!(Vec::from_iter(found.names), ["a/b:1", "busybox", "r.example/db:2"]);
        assert_eq!(Vec::from_iter(found.always_pulled), ["busybox"]);
    }
}
