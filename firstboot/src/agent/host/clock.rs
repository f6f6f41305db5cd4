//! The clock is set, or found wrong, before any certificate is made.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::pki;
use kiln_spec::status::Standing;
use time::{Duration, OffsetDateTime};

use super::systemd::{self, Service};
use crate::agent::{node::Node, text::joined};

const TIMESYNCD: &str = "systemd-timesyncd.service";

/// How long a node that is about to make its first certificates waits for a time server.
const FIRST_ANSWER: std::time::Duration = std::time::Duration::from_secs(10);

/// How far the operator's clock may be ahead of the node's.
const TOLERANCE: Duration = Duration::HOUR;

pub fn set(node: &Node) -> Result<()> {
    let is_synchronised = || Path::new("/run/systemd/timesync/synchronized").exists();
    match node.settings().time_servers.as_deref() {
        _ if !node.platform.has_own_clock() => {}
        Some([]) => systemd::stop(TIMESYNCD)?,
        servers => {
            let lines = servers.map(|servers| format!("NTP={}\nFallbackNTP=\n", joined(servers, " ")));
            let text = format!("[Time]\n{}", lines.unwrap_or_default());
            Service { unit: TIMESYNCD, files: vec![("/etc/systemd/timesyncd.conf.d/kiln.conf", 0o644, text)] }.run()?;
            if node.standing() != Standing::Member && systemd::is_active(TIMESYNCD) {
                let answered = || is_synchronised().then_some(()).context("no time server has answered");
                node.within(FIRST_ANSWER, answered).ok();
            }
        }
    }
    let issued = OffsetDateTime::from_unix_timestamp(node.metadata.issued)?;
    let ca = pki::validity(&node.metadata.kubernetes_ca)?;
    node.until(|| check(OffsetDateTime::now_utc(), is_synchronised(), issued, &ca))
}

fn check(now: OffsetDateTime, is_synchronised: bool, issued: OffsetDateTime, ca: &Range<OffsetDateTime>) -> Result<()> {
    const HINT: &str = "hint: set the machine's clock to UTC, or give it a time server that it can reach";
    let minute = |time: OffsetDateTime| format!("{} {:02}:{:02} UTC", time.date(), time.hour(), time.minute());
    ensure!(
        is_synchronised || now + TOLERANCE >= issued,
        "the clock is wrong: it shows {}, and the metadata was written at {}\n{HINT}",
        minute(now),
        minute(issued)
    );
    ensure!(
        ca.contains(&now),
        "the clock shows {}, and the cluster's CA is valid from {} to {}\n{HINT}",
        minute(now),
        minute(ca.start),
        minute(ca.end)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_clock_is_named_and_old_metadata_is_fine() {
        let day = |days| OffsetDateTime::UNIX_EPOCH + Duration::days(days);
        let checked = |now, is_synchronised| check(day(now), is_synchronised, day(1000), &(day(10)..day(5000)));
        assert!(checked(1000, false).is_ok() && checked(1400, false).is_ok());
        assert!(checked(999, false).unwrap_err().to_string().starts_with("the clock is wrong: it shows 1972-09-26"));
        assert!(checked(999, true).is_ok(), "the operator's clock was the wrong one");
        assert!(checked(6000, false).unwrap_err().to_string().starts_with("the clock shows"));
    }
}
