//! Names, labels and taints. Each is checked and put in its one spelling when it is parsed.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result, bail, ensure};

use crate::text::{as_text, checked_string};

checked_string!(
    /// A node's host name and the name of its Node, in lower case.
    NodeName,
    |text| dns_name(text, "node name", 63)
);

checked_string!(
    /// A cluster's name, in lower case.
    ClusterName,
    |text| dns_name(text, "cluster name", 63)
);

checked_string!(
    /// An addon's name, in lower case. Helm takes it for a release.
    AddonName,
    |text| dns_name(text, "name for an addon", 53)
);

checked_string!(
    /// A name in DNS, in lower case and without a final dot.
    DnsName,
    |text| {
        let name = dns_name(text, "host name", 253)?;
        let numeric = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
        ensure!(!numeric, "`{text}` is neither an IP address nor a host name");
        Ok(name)
    }
);

checked_string!(
    /// 32 hex digits, drawn once with a cluster's secrets.
    ClusterId,
    |text| {
        let is_id = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_id, "`{text}` is not a cluster id, which is 32 hex digits");
        Ok(text.to_ascii_lowercase())
    }
);

impl ClusterId {
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(hex::encode(bytes))
    }
}

checked_string!(
    /// The key of a label, an annotation or a taint: `[PREFIX/]NAME`. Only the prefix is lower-cased.
    LabelKey,
    |text| {
        let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
        ensure!(is_label_word(name), "`{text}` is not a key: after an optional `prefix/`, {LABEL_WORD}");
        let prefix = prefix.map(|prefix| dns_name(prefix, "key prefix", 253)).transpose()?;
        Ok(prefix.map_or_else(|| name.to_owned(), |prefix| format!("{prefix}/{name}")))
    }
);

checked_string!(
    /// The value of a label or a taint, which may be empty.
    LabelValue,
    |text| {
        ensure!(text.is_empty() || is_label_word(text), "`{text}` is not a label value: {LABEL_WORD}");
        Ok(text.to_owned())
    }
);

const LABEL_WORD: &str = "write up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";

fn is_label_word(text: &str) -> bool {
    let inside = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let at_end = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63 && text.starts_with(at_end) && text.ends_with(at_end) && text.chars().all(inside)
}

fn dns_name(text: &str, what: &str, longest: usize) -> Result<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_part = |part: &str| is_label_word(part) && !part.contains('_');
    ensure!(
        name.len() <= longest && name.split('.').all(is_part),
        "`{text}` is not a {what}: write up to {longest} letters, digits, `-` and `.`, with a letter or digit at \
         each end of each part"
    );
    Ok(name)
}

/// Declares an enum that is read whatever its letter case and separators.
macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident, $what:literal, { $($(#[$variant_doc:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($(#[$variant_doc])* $variant),+
        }

        impl $name {
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }

        impl FromStr for $name {
            type Err = anyhow::Error;

            fn from_str(text: &str) -> Result<Self> {
                let known = [$(Self::$variant),+].into_iter().find(|known| bare(known.as_str()) == bare(text));
                known.with_context(|| format!("`{text}` is not {}: write `{}`", $what, [$($word),+].join("` or `")))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        as_text!($name = [$($word),+]);
    };
}

fn bare(word: &str) -> String {
    word.replace(['-', '_', ' '], "").to_ascii_lowercase()
}

keywords!(Role, "a role", { ControlPlane = "control-plane", Worker = "worker" });

keywords!(
    /// How kube-proxy serves Services. With `None` it is not installed.
    ProxyMode,
    "a proxy mode",
    { Iptables = "iptables", Ipvs = "ipvs", Nftables = "nftables", None = "none" }
);

keywords!(TaintEffect, "a taint's effect", {
    NoSchedule = "NoSchedule",
    PreferNoSchedule = "PreferNoSchedule",
    NoExecute = "NoExecute",
});

keywords!(
    /// What an operator's certificate allows. `Operate` includes `Read`, and amounts to root on every node.
    Access,
    "a kind of access",
    { Read = "read", Operate = "operate" }
);

/// `KEY[=VALUE]:EFFECT`, as `kubectl taint` takes it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Taint {
    pub key: LabelKey,
    pub value: LabelValue,
    pub effect: TaintEffect,
}

impl FromStr for Taint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((pair, effect)) = text.rsplit_once(':') else {
            bail!("`{text}` is not a taint: write KEY=VALUE:EFFECT, such as `dedicated=infra:NoSchedule`");
        };
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        Ok(Self { key: key.parse()?, value: value.parse()?, effect: effect.parse()? })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.0.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

as_text!(Taint);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_name_is_lower_cased_once() {
        assert_eq!(" CP-1.Lab ".parse::<NodeName>().unwrap().as_str(), "cp-1.lab");
        assert_eq!(serde_json::from_str::<NodeName>("\"CP-1\"").unwrap().as_str(), "cp-1");
    }

    #[test]
    fn what_kubernetes_would_refuse_is_no_node_name() {
        for text in ["", "a_b", "-a", "a-", "a..b", "a b", "a\nb", "é", &"a".repeat(64)] {
            assert!(text.parse::<NodeName>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_mistyped_address_is_no_host_name() {
        assert!("192.0.2.300".parse::<DnsName>().is_err());
    }

    #[test]
    fn keywords_read_the_same_in_any_case_and_with_any_separator() {
        for text in ["control-plane", "Control_Plane", "controlplane", " control plane "] {
            assert_eq!(text.parse::<Role>().unwrap(), Role::ControlPlane);
        }
        assert!("master".parse::<Role>().unwrap_err().to_string().contains("`control-plane` or `worker`"));
    }

    #[test]
    fn a_taint_has_one_spelling() {
        for (text, normal) in [("a.io/B = c : noschedule", "a.io/B=c:NoSchedule"), ("a=:NoExecute", "a:NoExecute")] {
            assert_eq!(text.parse::<Taint>().unwrap().to_string(), normal);
        }
        for text in ["a=b", "a=b:Never", "=b:NoSchedule", "a=b,c:NoSchedule"] {
            assert!(text.parse::<Taint>().is_err(), "{text}");
        }
    }
}
