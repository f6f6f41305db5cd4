//! A small client of the JSON that API servers and etcd speak over HTTPS.

use std::{
    fmt,
    io::{BufRead, BufReader, Read},
    net::{IpAddr, Ipv4Addr},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use kiln_plumbing::pki::{self, Authority, Claim};
use kiln_spec::{
    metadata::{Identity, Metadata},
    net::Endpoint,
    text::Secret,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::{
    http::Request,
    tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig},
};

use crate::agent::threads::lock;

const JSON: &str = "application/json";
pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// The node's credentials, each with its open connections.
pub struct Clients {
    /// A control plane's own certificates, which exist only in memory.
    administrator: Option<ureq::Agent>,
    etcd: Option<ureq::Agent>,
    /// A worker speaks as its kubelet.
    kubelet: Mutex<Option<ureq::Agent>>,
}

impl Clients {
    pub fn new(metadata: &Metadata) -> Result<Self> {
        pki::validity(&metadata.kubernetes_ca)?;
        let claim = Claim::client("kiln-node", "system:masters", pki::FOR_EVER);
        let client = |ca: &str, key: &Secret| https(&Authority::open(ca, key)?.issue(&claim)?);
        let keys = metadata.keys.as_ref();
        Ok(Self {
            administrator: keys.map(|keys| client(&metadata.kubernetes_ca, &keys.kubernetes_ca_key)).transpose()?,
            etcd: keys.map(|keys| client(&keys.etcd_ca.certificate, &keys.etcd_ca.key)).transpose()?,
            kubelet: Mutex::default(),
        })
    }

    pub fn api_at(&self, endpoint: Endpoint, kubelet: impl FnOnce() -> Result<Identity>) -> Result<Api> {
        if let Some(agent) = &self.administrator {
            return Ok(Api::new(agent, endpoint));
        }
        let mut cached = lock(&self.kubelet);
        let agent = cached.take().map_or_else(|| https(&kubelet()?), Ok)?;
        Ok(Api::new(cached.insert(agent), endpoint))
    }

    pub fn etcd_at(&self, endpoint: Endpoint) -> Result<Api> {
        Ok(Api::new(self.etcd.as_ref().context("only a control plane can reach etcd")?, endpoint))
    }

    pub fn forget_kubelet(&self) {
        *lock(&self.kubelet) = None;
    }
}

fn https(identity: &Identity) -> Result<ureq::Agent> {
    let certificate = Certificate::from_pem(identity.certificate.as_bytes())?;
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(pki::provider())
        .root_certs(RootCerts::new_with_certs(&[Certificate::from_pem(identity.ca.as_bytes())?]))
        .client_cert(Some(ClientCert::new_with_certs(
            &[certificate],
            PrivateKey::from_pem(identity.key.0.as_bytes())?,
        )));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .http_status_as_error(false)
        .user_agent("kiln-node")
        .max_response_header_size(16 << 10)
        .input_buffer_size(32 << 10)
        .output_buffer_size(16 << 10);
    Ok(config.build().new_agent())
}

/// The server answered, and said no.
#[derive(Debug)]
pub struct Rejection {
    pub status: u16,
    pub message: String,
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (HTTP {})", self.message, self.status)
    }
}

impl std::error::Error for Rejection {}

/// The HTTP status behind an error, if the server answered at all.
pub fn status_of(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Rejection>().map(|rejection| rejection.status)
}

#[derive(Clone)]
pub struct Api {
    agent: ureq::Agent,
    pub endpoint: Endpoint,
    patience: Duration,
}

impl Api {
    fn new(agent: &ureq::Agent, endpoint: Endpoint) -> Self {
        Self { agent: agent.clone(), endpoint, patience: Duration::from_secs(30) }
    }

    pub fn with_patience(&self, seconds: u64) -> Self {
        Self { patience: Duration::from_secs(seconds), ..self.clone() }
    }

    /// Fails unless the API server and its etcd can serve.
    pub fn check_ready(&self) -> Result<()> {
        self.fetch("/readyz").map(drop)
    }

    pub fn fetch(&self, path: &str) -> Result<Vec<u8>> {
        self.send("GET", path, JSON, "")
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        match self.fetch(path) {
            Err(error) if status_of(&error) == Some(404) => Ok(None),
            body => Ok(Some(serde_json::from_slice(&body?).with_context(|| format!("cannot read {path}"))?)),
        }
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        Ok(serde_json::from_slice(&self.send("POST", path, JSON, &body.to_string())?)?)
    }

    /// Creates an object, or replaces the very version that it names. Either fails with 409 if another was quicker.
    pub fn swap(&self, object: &Value) -> Result<()> {
        let (collection, own) = paths(object);
        let is_new = object["metadata"]["resourceVersion"].is_null();
        let (method, path) = if is_new { ("POST", collection) } else { ("PUT", own) };
        self.send(method, &path, JSON, &object.to_string()).map(drop)
    }

    /// Server-side apply.
    pub fn apply(&self, object: &Value) -> Result<()> {
        self.apply_as("kiln", &paths(object).1, &object.to_string())
    }

    pub fn apply_as(&self, manager: &str, path: &str, json: &str) -> Result<()> {
        let path = format!("{path}?fieldManager={manager}&force=true");
        self.send("PATCH", &path, "application/apply-patch+yaml", json).map(drop)
    }

    pub fn patch(&self, path: &str, changes: &Value) -> Result<()> {
        self.send("PATCH", path, "application/merge-patch+json", &changes.to_string()).map(drop)
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        match self.send("DELETE", path, JSON, "") {
            Err(error) if status_of(&error) != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// The events of a watch, one to a line.
    pub fn watch(&self, path: &str) -> Result<impl BufRead + use<>> {
        Ok(BufReader::new(self.open("GET", path, JSON, "")?))
    }

    fn send(&self, method: &str, path: &str, kind: &str, body: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.open(method, path, kind, body)?.read_to_end(&mut bytes);
        read.with_context(|| format!("{} broke off", self.endpoint))?;
        Ok(bytes)
    }

    fn open(&self, method: &str, path: &str, kind: &str, body: &str) -> Result<impl Read + use<>> {
        let request = Request::builder().method(method).uri(format!("https://{}{path}", self.endpoint));
        let request = request.header("Content-Type", kind).body(body)?;
        let configured = self.agent.configure_request(request).timeout_global(Some(self.patience));
        let request = configured.timeout_connect(Some(Duration::from_secs(10))).build();
        let response =
            self.agent.run(request).map_err(|error| anyhow!("{} does not answer: {error}", self.endpoint))?;
        let status = response.status();
        let mut body = response.into_body();
        if !status.is_success() {
            let message = gist(&body.read_to_string().unwrap_or_default());
            bail!(Rejection { status: status.as_u16(), message: format!("{} says: {message}", self.endpoint) });
        }
        Ok(body.into_reader())
    }
}

/// The message of an error in JSON, or the checks of a health report that failed.
fn gist(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let failed: Vec<&str> = body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    match json["message"].as_str().or(json["reason"].as_str()) {
        Some(message) => message.to_owned(),
        None if failed.iter().any(|check| check.starts_with("poststarthook/")) => "still starting".to_owned(),
        None if failed.is_empty() => body.trim().chars().take(200).collect(),
        None => format!("not ready: {}", failed.join(", ")),
    }
}

/// Where an object's kind lives, and the object itself. It knows the kinds whose plural is a plain `s`.
fn paths(object: &Value) -> (String, String) {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let root = if text("/apiVersion") == "v1" { "api" } else { "apis" };
    let namespace = match text("/metadata/namespace") {
        "" => String::new(),
        namespace => format!("/namespaces/{namespace}"),
    };
    let collection = format!("/{root}/{}{namespace}/{}s", text("/apiVersion"), text("/kind").to_lowercase());
    (collection.clone(), format!("{collection}/{}", text("/metadata/name")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_health_report_is_cut_down_to_what_failed() {
        assert_eq!(gist("[+]ping ok\n[-]etcd failed: reason withheld\nreadyz check failed"), "not ready: etcd");
    }
}
