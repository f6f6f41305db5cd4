//! Debian's descriptions of packages, as in an index, a `.deb` or dpkg's status file.

use std::{cmp::Ordering, collections::BTreeSet, fmt, str::FromStr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use deb822_fast::borrowed::{BorrowedField, BorrowedParagraph, iter_paragraphs_borrowed};
use kiln_spec::release::Blob;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub essential: bool,
    /// Debian's priority `required`, `important` or `standard`: apt prefers such a provider.
    pub preferred: bool,
    /// Its place in a repository, if this is from an index.
    pub file: Option<(String, Blob)>,
    // Relations are parsed on demand: an index has 70,000 packages, and an image needs 200.
    pub depends: String,
    pub pre_depends: String,
    pub provides: String,
    /// With `Breaks`.
    pub conflicts: String,
}

impl Package {
    /// The packages in `text` that run on amd64 and whose name is `wanted`.
    pub fn parse_all(text: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<Self>> {
        let mut packages = Vec::new();
        for paragraph in iter_paragraphs_borrowed(text) {
            let paragraph = paragraph?;
            let runs_here = matches!(paragraph.get_single("Architecture"), Some("amd64" | "all"));
            if runs_here && paragraph.get_single("Package").is_some_and(&wanted) {
                packages.push(Self::from_paragraph(&paragraph)?);
            }
        }
        Ok(packages)
    }

    fn from_paragraph(paragraph: &BorrowedParagraph<'_>) -> Result<Self> {
        let field = |name: &str| paragraph.get_field(name).map_or_default(BorrowedField::join);
        let file = paragraph.get_single("Filename").map(|path| {
            anyhow::Ok((path.to_owned(), Blob { digest: field("SHA256").parse()?, size: field("Size").parse()? }))
        });
        Ok(Self {
            name: field("Package"),
            version: field("Version"),
            essential: paragraph.get_single("Essential") == Some("yes"),
            preferred: matches!(paragraph.get_single("Priority"), Some("required" | "important" | "standard")),
            file: file.transpose().with_context(|| format!("in the package {}", field("Package")))?,
            depends: field("Depends"),
            pre_depends: field("Pre-Depends"),
            provides: field("Provides"),
            conflicts: [field("Conflicts"), field("Breaks")].join(","),
        })
    }

    /// A package with no files that stands in for `names`.
    pub fn provided<'a>(names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let names: Result<Vec<String>> = names.map(|name| Ok(name.parse::<Relation>()?.to_string())).collect();
        Ok(Self { name: "kiln-provided".into(), version: "1".into(), provides: names?.join(", "), ..Self::default() })
    }

    /// Everything that must be installed with this package: one of each inner list.
    pub fn needs(&self) -> Result<Vec<Vec<Relation>>> {
        Ok([self.relations(&self.pre_depends)?, self.relations(&self.depends)?].concat())
    }

    /// Parses one of this package's fields.
    pub fn relations(&self, field: &str) -> Result<Vec<Vec<Relation>>> {
        let groups = field.split(',').filter(|group| !group.trim().is_empty());
        let parsed: Result<_> = groups.map(|group| group.split('|').map(str::parse).collect()).collect();
        parsed.with_context(|| format!("in the package {self}"))
    }

    /// Its own name, and those that it provides.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let provided = self.provides.split(',').filter_map(|item| item.split(['(', ':']).next());
        [self.name.as_str()].into_iter().chain(provided.map(str::trim).filter(|name| !name.is_empty()))
    }

    pub fn satisfies(&self, wanted: &Relation) -> bool {
        let mut provided = self
            .provides
            .split(',')
            .filter(|item| item.contains(&wanted.name))
            .filter_map(|item| item.parse::<Relation>().ok());
        wanted.accepts(&self.name, Some(&self.version))
            || provided.any(|item| wanted.accepts(&item.name, item.limit.as_ref().map(|(_, version)| version.as_str())))
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, self.version)
    }
}

/// `name`, `name (>= 1.2)`, or as apt takes them, `name=1.2-3` and `name=1.2*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub name: String,
    limit: Option<(&'static str, String)>,
}

impl Relation {
    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), limit: None }
    }

    pub fn accepts(&self, name: &str, version: Option<&str>) -> bool {
        name == self.name
            && self.limit.as_ref().is_none_or(|(operator, limit)| {
                if let Some(start) = limit.strip_suffix('*') {
                    return version.is_some_and(|version| is_in_series(version, start));
                }
                version.is_some_and(|version| match compare_versions(version, limit) {
                    Ordering::Less => operator.contains('<'),
                    Ordering::Equal => operator.contains('='),
                    Ordering::Greater => operator.contains('>'),
                })
            })
    }
}

/// Whether `version` starts with the whole numbers of `start`, whatever its epoch: 1.3* has 1.3.2, and not 1.34.
fn is_in_series(version: &str, start: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let versions = [version, version.split_once(':').map_or(version, |(_, rest)| rest)];
    versions
        .iter()
        .filter_map(|version| version.strip_prefix(start))
        .any(|rest| !(start.ends_with(is_digit) && rest.starts_with(is_digit)))
}

impl FromStr for Relation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || anyhow!("`{}` is not a package: write `name`, or `name (>= 1.2)`", text.trim());
        let (name, rest) = text.split_at(text.find(['(', '<', '>', '=']).unwrap_or(text.len()));
        let (name, architecture) = name.trim().split_once(':').unwrap_or((name.trim(), "any"));
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c));
        ensure!(is_name, malformed());
        // No package here has a foreign architecture, so such a name stays apart.
        let suffix = if matches!(architecture, "any" | "native" | "amd64") { "" } else { ":foreign" };
        let name = name.to_ascii_lowercase() + suffix;
        let rest = rest.trim().trim_start_matches('(').trim_end_matches(')').trim();
        if rest.is_empty() || rest == "=*" {
            return Ok(Self { name, limit: None });
        }
        let Some(operator) = ["<<", "<=", ">>", ">=", "="].into_iter().find(|operator| rest.starts_with(operator))
        else {
            bail!(malformed())
        };
        let version = rest[operator.len()..].trim();
        let is_plain = version.chars().all(|c| c.is_ascii_alphanumeric() || "+-.:~_*".contains(c));
        ensure!(is_plain && version.starts_with(|c: char| c.is_ascii_alphanumeric()), malformed());
        ensure!(version.find('*').is_none_or(|star| operator == "=" && star + 1 == version.len()), malformed());
        Ok(Self { name, limit: Some((operator, version.to_owned())) })
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.limit {
            Some((operator, version)) => write!(f, "{} ({operator} {version})", self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// The indexes of those of `packages` that `roots` are or depend on. Of several that would do, the first counts.
pub fn closure(packages: &[Package], roots: impl IntoIterator<Item = Vec<Relation>>) -> Result<BTreeSet<usize>> {
    let mut found = BTreeSet::new();
    let mut needs: Vec<Vec<Relation>> = roots.into_iter().collect();
    while let Some(choices) = needs.pop() {
        let meeting = |wanted: &Relation| {
            let real = packages.iter().position(|package| wanted.accepts(&package.name, Some(&package.version)));
            real.or_else(|| packages.iter().position(|package| package.satisfies(wanted)))
        };
        if let Some(index) = choices.iter().find_map(meeting).filter(|&index| found.insert(index)) {
            needs.extend(packages[index].needs()?);
        }
    }
    Ok(found)
}

/// Debian's essential packages among `packages`, as roots for [`closure`].
pub fn essential(packages: &[Package]) -> impl Iterator<Item = Vec<Relation>> {
    packages.iter().filter(|package| package.essential).map(|package| vec![Relation::named(&package.name)])
}

pub fn compare_versions(a: &str, b: &str) -> Ordering {
    match (debversion::Version::parse_lenient(a), debversion::Version::parse_lenient(b)) {
        (Ok(a), Ok(b)) => a.cmp(&b),
        _ => a.cmp(b),
    }
}

/// The version that the program's makers gave it: `1.7.24` of `1:1.7.24~ds1-6`.
pub fn upstream_version(version: &str) -> &str {
    let version = version.split_once(':').map_or(version, |(_, rest)| rest);
    version.split(['-', '+', '~']).next().unwrap_or(version)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_relation_reads_the_same_however_it_is_typed() {
        for text in ["etcd (>= 3.5)", " Etcd>=3.5", "etcd:any ( >=3.5 )", "etcd >= 3.5"] {
            assert_eq!(text.parse::<Relation>().unwrap().to_string(), "etcd (>= 3.5)");
        }
        for text in ["", "a b", "--purge", "a (~ 1)", "a (>= )", "a, b"] {
            assert!(text.parse::<Relation>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_series_has_the_versions_that_start_with_its_whole_numbers() {
        let series: Relation = "a=1.3*".parse().unwrap();
        let versions = ["1.3", "1.3.2-1", "5:1.3-1", "1.34", "11.3"];
        assert_eq!(versions.map(|version| series.accepts("a", Some(version))), [true, true, true, false, false]);
        assert_eq!("a=*".parse::<Relation>().unwrap(), Relation::named("a"));
        assert!(["a (>= 1*)", "a=1*2"].iter().all(|text| text.parse::<Relation>().is_err()));
    }

    #[test]
    fn only_a_versioned_provide_meets_a_versioned_need() {
        let package = Package { provides: "awk, libfoo (= 2:1.0~rc1)".into(), ..Package::default() };
        let needs = ["awk", "awk (>= 1)", "libfoo (<< 2:1.0)", "libfoo (>= 2:1.0)", "libfoo (>> 9)"];
        assert_eq!(needs.map(|need| package.satisfies(&need.parse().unwrap())), [true, false, true, false, true]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_parses_prints_as_something_that_parses_the_same(text in "[a-cé ]{0,3}[(<>= ]{0,3}[0-2.~)]{0,4}") {
            if let Ok(relation) = text.parse::<Relation>() {
                prop_assert_eq!(relation.to_string().parse::<Relation>().unwrap().name, relation.name);
            }
        }
    }
}
