//! The list of a release's files: compressed JSON that says of each path in the root what it is.

use std::{
    collections::BTreeMap,
    io::{BufReader, BufWriter, IntoInnerError, Read},
};

use anyhow::{Context, Result};
use kiln_spec::digest::Digest;
use serde::{Deserialize, Serialize, Serializer};

use crate::tree::{Content, Entry, Kind, Tree};

/// Millions of files.
const MAX_BYTES: u64 = 1 << 30;

const LINK: &str = "link to ";

pub type Files = BTreeMap<String, File>;

#[derive(Clone, Serialize, Deserialize)]
pub struct File {
    /// Its kind, and its size, target or device number.
    pub what: String,
    /// Mode, owner and a digest of any xattrs.
    pub access: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    pub size: u64,
    /// The blob that it is in. A folder is in many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub package: Option<String>,
}

/// Who brought a file is no part of it.
impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        (&self.what, &self.access, self.digest) == (&other.what, &other.access, other.digest)
    }
}

impl File {
    pub fn link_target(&self) -> Option<&str> {
        self.what.strip_prefix(LINK)
    }
}

/// `origin` names the layer and the package of a path.
pub fn write(root: &Tree, origin: impl Fn(&str) -> (String, Option<String>)) -> Result<Content> {
    let mut compressed = BufWriter::new(zstd::Encoder::new(Vec::new(), 3)?);
    let files = root.iter().map(|(path, entry)| (path, describe(entry, (!entry.is_dir()).then(|| origin(path)))));
    serde_json::Serializer::new(&mut compressed).collect_map(files)?;
    Ok(Content::from_bytes(compressed.into_inner().map_err(IntoInnerError::into_error)?.finish()?))
}

pub fn read(content: &Content) -> Result<Files> {
    let bytes = content.read()?;
    let json = BufReader::new(zstd::Decoder::new(&bytes[..])?.take(MAX_BYTES));
    serde_json::from_reader(json).context("the list of files is damaged")
}

fn describe(entry: &Entry, origin: Option<(String, Option<String>)>) -> File {
    let what = match &entry.kind {
        Kind::Dir => "folder".to_owned(),
        Kind::File { content, .. } => format!("{} bytes", content.size),
        Kind::Symlink(target) => format!("{LINK}{target}"),
        Kind::CharDevice { major, minor } => format!("character device {major}:{minor}"),
        Kind::BlockDevice { major, minor } => format!("block device {major}:{minor}"),
        Kind::Fifo => "pipe".to_owned(),
    };
    let xattrs = (!entry.xattrs.is_empty()).then(|| Digest::of(serde_json::json!(entry.xattrs).to_string()).hex());
    let xattrs = xattrs.map_or_default(|hex| format!(" xattrs {}", &hex[..8]));
    let access = format!("{:04o} {}:{}{xattrs}", entry.mode, entry.uid, entry.gid);
    let (digest, size) = entry.content().map(|content| (content.digest, content.size)).unzip();
    let (layer, package) = origin.unzip();
    File { what, access, digest, size: size.unwrap_or(0), layer, package: package.flatten() }
}
