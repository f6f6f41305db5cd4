//! Bytes that a user's file holds, or only points to because they may be secret.

use std::{
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use kiln_plumbing::file;
use kiln_spec::{metadata::MAX_BYTES, text::Secret};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::document::Document;

/// A file or a variable is read only to make metadata.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Content(String),
    File(PathBuf),
    Env(String),
}

/// As three keys, so that they can stand in a table with others.
impl JsonSchema for Source {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Source".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "object",
            "properties": { "content": { "type": "string" }, "file": { "type": "string" }, "env": { "type": "string" } },
        })
    }
}

impl Source {
    pub fn read(&self, folder: &Path) -> Result<Vec<u8>> {
        match self {
            Self::Content(text) => Ok(text.clone().into()),
            Self::Env(name) => {
                // CI systems set a secret that is missing to nothing.
                let value = std::env::var_os(name).filter(|value| !value.is_empty());
                Ok(value
                    .with_context(|| format!("the environment variable {name} is not set, or is empty"))?
                    .into_vec())
            }
            Self::File(path) => file::read_at_most(folder.join(path), MAX_BYTES as u64).map_err(|error| {
                match error.downcast_ref::<io::Error>().map(io::Error::kind) {
                    Some(io::ErrorKind::FileTooLarge) => anyhow!("{error:#}\nhint: bake large files into a layer"),
                    _ => error,
                }
            }),
        }
    }
}

/// A secret text, which never stands in the file itself.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(with = "Source")]
pub struct Hidden(Source);

impl TryFrom<toml::Value> for Hidden {
    type Error = &'static str;

    /// The error must not repeat the value.
    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let source = value.try_into().ok().filter(|source| !matches!(source, Source::Content(_)));
        source.map(Self).ok_or("this is a secret\nhint: give it as `{ env = \"NAME\" }` or `{ file = \"PATH\" }`")
    }
}

impl Hidden {
    /// Without the line end that an editor adds.
    pub fn read(&self, folder: &Path) -> Result<Secret> {
        let text = Document::from_bytes("a secret", &self.0.read(folder)?)?.text;
        Ok(Secret(text.strip_suffix('\n').unwrap_or(&text).to_owned()))
    }
}
