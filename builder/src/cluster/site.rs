//! A cluster as one checkout knows it: its file, its keys or a credential, and its ledger.

use anyhow::{Context, Result, bail};
use kiln_spec::{metadata::Identity, net::Endpoint};

use super::{
    Cluster, Node, Paths, Secrets,
    ledger::LedgerFile,
    operator_name,
    reach::{self, Reach},
    secrets::{Origin, credential::Credential},
};
use crate::{
    progress,
    release::{Reference, Release, Repository},
};

pub struct Site {
    pub paths: Paths,
    pub cluster: Cluster,
    /// A local cluster has one.
    pub reach: Option<Reach>,
    pub ledger: LedgerFile,
    secrets: Option<Secrets>,
    /// Issued for this run alone, where there are secrets.
    credential: Credential,
}

impl Site {
    pub fn open(paths: Paths) -> Result<Self> {
        let cluster = Cluster::load(&paths.file)?;
        let secrets = (!paths.secrets.is_file()).then(|| Secrets::open(&paths, &cluster)).transpose()?;
        let credential = match &secrets {
            Some(secrets) => Credential::for_this_run(secrets, &operator_name())?,
            None => Credential::open(&paths)?,
        };
        let reach = Reach::read(&paths)?;
        let path = if reach.is_some() { reach::ledger_path(&paths) } else { paths.id_file() };
        let ledger = LedgerFile { path, id: credential.cluster_id.clone() };
        Ok(Self { paths, cluster, reach, ledger, secrets, credential })
    }

    pub fn has_secrets(&self) -> bool {
        self.secrets.is_some()
    }

    pub fn secrets(&self) -> Result<&Secrets> {
        let Some(secrets) = &self.secrets else {
            let path = self.paths.secrets.display();
            bail!(
                "this needs the cluster's secrets, and {path} is only a credential\nhint: name them with `--secrets`"
            );
        };
        Ok(secrets)
    }

    pub fn identity(&self) -> &Identity {
        &self.credential.identity
    }

    pub fn origin(&self) -> Origin {
        self.credential.origin
    }

    /// The release that a new `node` gets. A channel is read once, and after that only by `kiln upgrade`.
    pub fn release(&self, repository: &Repository, node: &Node) -> Result<Release> {
        let (image, ledger) = (node.image.parse::<Reference>()?, self.ledger.read()?);
        if let Some(digest) = ledger.releases.get(&node.image) {
            let pinned = repository.find(&format!("{}@{digest}", image.name()));
            return pinned
                .with_context(|| format!("{} has recorded a release for {image}", self.ledger.path.display()));
        }
        let release = repository.find(&node.image)?;
        if image.channel().is_some() {
            self.ledger.update(|ledger| ledger.releases.extend([(node.image.clone(), release.digest)]))?;
        }
        Ok(release)
    }

    /// Reports a change that the ledger has noted. A local cluster's ledger stays out of git.
    pub fn say_changed(&self, what: &str) {
        let reminder = self.reach.is_none().then(|| format!("; commit {}", self.ledger.path.display()));
        progress::say(format_args!("{what}{}", reminder.unwrap_or_default()));
    }

    /// Where this machine connects to get to `endpoint`.
    pub fn route(&self, endpoint: &Endpoint) -> Result<Endpoint> {
        self.reach.as_ref().map_or(Ok(endpoint.clone()), |reach| reach.forward(endpoint))
    }
}
