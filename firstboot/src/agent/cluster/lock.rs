//! Locks in the cluster, which lapse unless they are renewed.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use kiln_spec::api::{LOCK_SECONDS, Reason};
use serde_json::json;
use time::OffsetDateTime;

use super::vault::NAMESPACE;
use crate::agent::kube::{
    client::{Api, status_of},
    object::{Data, config_map},
};

pub struct Kind {
    name: &'static str,
    seconds: u64,
}

/// Held by one run of `kiln` that changes the cluster.
pub const OPERATOR: Kind = Kind { name: "operator-lock", seconds: LOCK_SECONDS };

/// Held while etcd's members change, so that they change one at a time.
pub const MEMBERS: Kind = Kind { name: "members-lock", seconds: 30 };

/// Held by the control plane that keeps the addons.
pub const ADDONS: Kind = Kind { name: "addons-lock", seconds: 20 };

/// Takes the lock, or extends it if `token` holds it.
pub fn take(api: &Api, kind: &Kind, token: &str, holder: &str) -> Result<()> {
    let (found, now) = (read(api, kind)?, now());
    if let Some(other) = blocker(&found, kind, token, now) {
        anyhow::bail!(Reason::Locked.because(format!("the cluster is being changed by {other}")));
    }
    write(api, kind, &found, token, holder, now + kind.seconds)
}

/// Extends the lock, and fails if `token` has lost it.
pub fn confirm(api: &Api, kind: &Kind, token: &str) -> Result<()> {
    let mut found = read(api, kind)?;
    let holder = found.data.remove("holder").unwrap_or_default();
    let is_held = found.data.get("token").is_some_and(|held| held == token);
    ensure!(is_held, Reason::Locked.because("this command has lost the cluster's lock\nhint: run it again"));
    match write(api, kind, &found, token, &holder, now() + kind.seconds) {
        // The holder extended it at the same moment, or it has just been lost: the next look tells.
        Err(error) if error.is::<kiln_spec::api::Refusal>() => confirm(api, kind, token),
        written => written,
    }
}

pub fn release(api: &Api, kind: &Kind, token: &str) -> Result<()> {
    let found = read(api, kind)?;
    if found.data.get("token").is_some_and(|held| held == token) { write(api, kind, &found, "", "", 0) } else { Ok(()) }
}

/// Keeps extending a lock that was taken while `work` runs.
pub fn extend_during<T>(api: &Api, kind: &Kind, token: &str, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_secs(kind.seconds / 4)) == Err(RecvTimeoutError::Timeout) {
                // etcd can be away for a moment while its members change.
                confirm(&api.with_patience(5), kind, token).ok();
            }
        });
        let outcome = work();
        drop(working);
        outcome
    })
}

/// Like [`extend_during`], and then lets go. A lock that cannot be released lapses.
pub fn release_after<T>(api: &Api, kind: &Kind, token: &str, work: impl FnOnce() -> T) -> T {
    let outcome = extend_during(api, kind, token, work);
    release(api, kind, token).ok();
    outcome
}

pub fn now() -> u64 {
    OffsetDateTime::now_utc().unix_timestamp().unsigned_abs()
}

fn read(api: &Api, kind: &Kind) -> Result<Data> {
    Ok(api.get(&format!("/api/v1/namespaces/{NAMESPACE}/configmaps/{}", kind.name))?.unwrap_or_default())
}

/// Who else holds the lock. One that ends implausibly late was written by a wrong clock, and must not block for ever.
fn blocker<'a>(found: &'a Data, kind: &Kind, token: &str, now: u64) -> Option<&'a String> {
    let ends: u64 = found.data.get("ends")?.parse().ok()?;
    let is_held = found.data.get("token")? != token && (now..now + kind.seconds + 3600).contains(&ends);
    found.data.get("holder").filter(|_| is_held)
}

fn write(api: &Api, kind: &Kind, found: &Data, token: &str, holder: &str, ends: u64) -> Result<()> {
    let mut object =
        config_map(NAMESPACE, kind.name, &json!({ "token": token, "holder": holder, "ends": ends.to_string() }));
    if !found.metadata.resource_version.is_empty() {
        object["metadata"]["resourceVersion"] = json!(found.metadata.resource_version);
    }
    api.swap(&object).map_err(|error| match status_of(&error) {
        Some(409) => Reason::Locked.because("another has just begun to change the cluster").into(),
        _ => error,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_blocks_others_until_it_lapses() {
        let found: Data =
            serde_json::from_value(json!({ "data": { "token": "a", "holder": "ada", "ends": "9000" } })).unwrap();
        let blocked = |token, now| blocker(&found, &OPERATOR, token, now).is_some();
        assert_eq!(
            [blocked("b", 8990), blocked("a", 8990), blocked("b", 9001), blocked("b", 10)],
            [true, false, false, false]
        );
    }
}
