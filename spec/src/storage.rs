//! Which of a machine's disks Kiln may use, and for what.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    hardware::{Disk, Holding, matches},
    text::{as_text, checked_string},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    /// Where the installer may write. An empty rule stands for the only blank disk.
    pub disk: Rule,
    /// Whether it may write over other data there.
    pub wipe: bool,
    pub slot_size: Option<Size>,
    pub data: Vec<DataDisk>,
}

/// A disk must fit all that is given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wwn: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// `*` stands for any text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Sizes>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataDisk {
    pub disk: Rule,
    pub mount: MountPoint,
}

checked_string!(
    /// A folder that lasts, and that holds nothing which a reimage must wipe.
    MountPoint,
    |text| {
        let parts: Vec<&str> = text.split('/').filter(|part| !["", "."].contains(part)).collect();
        let plain = text.starts_with('/') && !parts.contains(&"..") && !text.contains(char::is_control);
        let lasts = matches!(parts[..], ["home" | "mnt" | "opt" | "srv", ..] | ["var", _, ..]);
        ensure!(plain && lasts, "`{text}` is no folder in /var, /mnt, /srv, /opt or /home, where data disks go");
        let is_ours = matches!(
            parts[..],
            ["opt"]
                | ["opt", "cni", ..]
                | ["var", "lib" | "log" | "run"]
                | ["var", "lib", "kiln" | "etcd" | "kubelet", ..]
        );
        ensure!(!is_ours, "`{text}` holds the node's own state, which cannot be on a data disk");
        Ok(format!("/{}", parts.join("/")))
    }
);

/// A number of bytes, written with a unit: `480GB`, `1.5 TiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

const UNITS: [(&str, u64); 6] = [
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("TB", 1_000_000_000_000),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
];

impl FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let bytes = UNITS.iter().find_map(|(name, unit)| {
            let number = lower.strip_suffix(&name.to_ascii_lowercase())?.trim();
            let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
            let thousandths: u64 = format!("{whole}{fraction:0<3}").parse().ok().filter(|_| fraction.len() <= 3)?;
            Some(thousandths.checked_mul(*unit)? / 1000).filter(|&bytes| bytes >= 1_000_000)
        });
        bytes
            .map(Self)
            .with_context(|| format!("`{text}` is not a size: write a number and MB, GB, TB, MiB, GiB or TiB"))
    }
}

/// Rounded up to whole MiB, unless it is whole in some unit.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, unit) = UNITS.into_iter().find(|(_, unit)| self.0.is_multiple_of(*unit)).unwrap_or(UNITS[2]);
        write!(f, "{}{name}", self.0.div_ceil(unit))
    }
}

as_text!(Size);

checked_string!(
    /// `>= 400GB`, `< 1TB`, `400GB..1TB`, or `480GB` give or take 2%.
    Sizes,
    |text| bounds(text).map(|_| text.to_owned())
);

fn bounds(text: &str) -> Result<RangeInclusive<u64>> {
    let size = |text: &str| text.parse().map(|Size(bytes)| bytes);
    let range = match (text.split_once(".."), text.trim_start_matches(['<', '>', '='])) {
        (Some((low, high)), _) => size(low)?..=size(high)?,
        (None, rest) => match (&text[..text.len() - rest.len()], size(rest)?) {
            (">=", bytes) => bytes..=u64::MAX,
            (">", bytes) => bytes + 1..=u64::MAX,
            ("<=", bytes) => 0..=bytes,
            ("<", bytes) => 0..=bytes - 1,
            ("" | "=", bytes) => bytes - bytes / 50..=bytes + bytes / 50,
            (other, _) => bail!("`{other}` compares nothing: write `>=`, `>`, `<=` or `<`"),
        },
    };
    ensure!(!range.is_empty(), "`{text}` ends before it starts");
    Ok(range)
}

/// As it compares: udev writes `_` for a space, and vendors pad with spaces.
fn plain(text: &str) -> String {
    text.to_lowercase().split([' ', '_']).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

/// Without the prefix that the kernel, `lsblk` or udev gives it.
fn plain_wwn(text: &str) -> String {
    let lower = text.trim().to_lowercase();
    let prefixes = ["wwn-", "nvme-", "0x", "naa.", "eui."];
    prefixes.iter().fold(lower.as_str(), |rest, prefix| rest.strip_prefix(prefix).unwrap_or(rest)).replace(':', "")
}

impl Rule {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn fits(&self, disk: &Disk) -> bool {
        let is_path = |path: &String| {
            let by_path = path.trim_start_matches("/dev/disk/by-path/");
            // udev has both spellings for a SATA disk.
            let by_path = if by_path.contains("-ata-") { by_path.trim_end_matches(".0") } else { by_path };
            path.trim_start_matches("/dev/") == disk.name || by_path == disk.path
        };
        self.serial.as_ref().is_none_or(|serial| plain(serial) == plain(&disk.serial))
            && self.wwn.as_ref().is_none_or(|wwn| plain_wwn(wwn) == plain_wwn(&disk.wwn))
            && self.path.as_ref().is_none_or(is_path)
            && self.model.as_ref().is_none_or(|model| matches(&plain(model), &plain(&disk.model)))
            && self.size.as_ref().is_none_or(|size| bounds(size.as_str()).is_ok_and(|it| it.contains(&disk.size)))
    }

    /// The one disk of `among` that fits.
    fn pick<'a>(&self, among: impl Iterator<Item = &'a Disk>) -> Result<&'a Disk> {
        match among.filter(|disk| self.fits(disk)).collect::<Vec<_>>()[..] {
            [disk] => Ok(disk),
            [] => bail!("no disk fits {self}"),
            ref several => bail!("{} disks fit {self}", several.len()),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.size.as_ref().map(Sizes::to_string);
        let keys = ["serial", "wwn", "path", "model", "size"].into_iter();
        let given = keys.zip([&self.serial, &self.wwn, &self.path, &self.model, &size]);
        let given: Vec<_> = given.filter_map(|(key, value)| Some(format!("{key} = {:?}", value.as_ref()?))).collect();
        write!(f, "{{ {} }}", given.join(", "))
    }
}

/// What the installer is to do.
#[derive(Debug, PartialEq, Eq)]
pub enum Target<'a> {
    Write(&'a Disk),
    /// Kiln is installed there, and stays.
    Start(&'a Disk),
}

impl Storage {
    /// `replaces` says whether the Kiln that is installed on a disk may go.
    pub fn target<'a>(&self, disks: &'a [Disk], replaces: impl Fn(&Disk) -> bool) -> Result<Target<'a>> {
        self.choose(disks, replaces).map_err(|error| with_list(&error, disks))
    }

    fn choose<'a>(&self, disks: &'a [Disk], replaces: impl Fn(&Disk) -> bool) -> Result<Target<'a>> {
        let is_kiln = |disk: &Disk| matches!(disk.holds, Holding::Kiln(_));
        let usable = || disks.iter().filter(|disk| disk.holds != Holding::BootMedium);
        let is_data = |disk: &Disk| !is_kiln(disk) && self.data.iter().any(|data| data.disk.fits(disk));
        // A machine that is installed stays so, whatever the rule has come to mean since.
        let mut installed: Vec<_> = usable().filter(|disk| is_kiln(disk)).collect();
        installed.sort_by_key(|disk| !self.disk.fits(disk));
        if let Some(kept) = installed.iter().find(|disk| !replaces(disk)) {
            return Ok(Target::Start(kept));
        }
        if !self.disk.is_empty() {
            let disk = self.disk.pick(usable())?;
            ensure!(!is_data(disk), "{} fits both `disk` and one of `data_disks`", disk.name);
            ensure!(
                self.wipe || !matches!(disk.holds, Holding::Other(_)),
                "{} holds {}, which stays unless `disk` has `wipe = true`",
                disk.name,
                disk.holds
            );
            return Ok(Target::Write(disk));
        }
        let begun: Vec<_> = usable().filter(|disk| is_kiln(disk) || disk.holds == Holding::Unfinished).collect();
        let blank = || usable().filter(|disk| disk.holds == Holding::Nothing && !is_data(disk)).collect();
        match (if begun.is_empty() { blank() } else { begun })[..] {
            [disk] => Ok(Target::Write(disk)),
            [] => bail!("no disk is blank, and the node has no `disk` rule"),
            ref several => bail!("{} disks could be meant, and the node has no `disk` rule", several.len()),
        }
    }

    /// The disk of each of [`Self::data`]. None is the one called `system`.
    pub fn data_disks<'a>(&self, disks: &'a [Disk], system: &str) -> Result<Vec<&'a Disk>> {
        let mut found: Vec<&Disk> = Vec::new();
        for DataDisk { disk: rule, mount } in &self.data {
            let disk = rule.pick(disks.iter().filter(|disk| disk.name != system));
            let disk = disk.map_err(|error| with_list(&error, disks)).context(format!("the data disk for {mount}"))?;
            ensure!(!found.contains(&disk), "{} fits two of `data_disks`", disk.name);
            found.push(disk);
        }
        Ok(found)
    }
}

fn with_list(error: &anyhow::Error, disks: &[Disk]) -> anyhow::Error {
    if disks.is_empty() {
        return anyhow::anyhow!("{error}: the machine shows no disk\nhint: name its driver in `initrd_modules`");
    }
    let list: Vec<_> = disks.iter().map(|disk| format!("\n  {disk}")).collect();
    anyhow::anyhow!("{error}; the disks are:{}", list.concat())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const KILN: Holding = Holding::Kiln(String::new());

    fn data() -> Holding {
        Holding::Other("a partition table".into())
    }

    /// `sda` has the serial `S0`, and so on.
    fn disks(holdings: impl IntoIterator<Item = Holding>) -> Vec<Disk> {
        let disk = |(holds, index): (Holding, u8)| Disk {
            name: format!("sd{}", char::from(b'a' + index)),
            serial: format!("S{index}"),
            wwn: format!("naa.5000c500a1b2c3d{index}"),
            path: format!("pci-0000:00:1f.2-ata-{}", index + 1),
            model: "Samsung SSD 860".into(),
            size: 480_103_981_056 << index,
            sector: 512,
            holds,
        };
        holdings.into_iter().zip(0..).map(disk).collect()
    }

    fn rule(key: &str, value: &str) -> Rule {
        serde_json::from_value(serde_json::json!({ key: value })).unwrap()
    }

    fn outcome(storage: &Storage, disks: &[Disk], replaces: bool) -> String {
        match storage.target(disks, |_| replaces) {
            Ok(Target::Write(disk)) => format!("write {}", disk.name),
            Ok(Target::Start(disk)) => format!("start {}", disk.name),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_rule_fits_however_the_tools_spell_it() {
        let disks = disks([data(), data()]);
        for (key, value, expected) in [
            ("serial", " s1 ", "sdb"),
            ("serial", "S", ""),
            ("wwn", "0x5000C500A1B2C3D0", "sda"),
            ("wwn", "wwn-0x5000c500a1b2c3d1", "sdb"),
            ("path", "/dev/sdb", "sdb"),
            ("path", "/dev/disk/by-path/pci-0000:00:1f.2-ata-1.0", "sda"),
            ("model", "samsung_ssd_8*", "sdasdb"),
            ("model", "Samsung", ""),
            ("size", "480GB", "sda"),
            ("size", "447.1 gib", "sda"),
            ("size", "500GB", ""),
            ("size", "> 0.5TB", "sdb"),
            ("size", "<=1TB", "sdasdb"),
            ("size", "400GB .. 600GB", "sda"),
        ] {
            let fitting: String = disks.iter().filter(|disk| rule(key, value).fits(disk)).map(|it| &*it.name).collect();
            assert_eq!(fitting, expected, "{key} = {value}");
        }
        for text in ["480", "GB", "=> 1TB", "2TB..1TB", "1,5TB", "-1GB", "99999999999TB"] {
            assert!(text.parse::<Sizes>().is_err(), "{text}");
        }
    }

    #[test]
    fn with_no_rule_only_the_one_blank_disk_is_taken() {
        use Holding::{BootMedium, Nothing, Unfinished};
        for (holdings, expected) in [
            (vec![data(), BootMedium, Nothing], "write sdc"),
            (vec![Nothing, Unfinished], "write sdb"),
            (vec![Nothing, KILN], "start sdb"),
            (vec![Nothing, Nothing], "2 disks could be meant"),
            (vec![data(), BootMedium], "no disk is blank"),
            (vec![], "no disk is blank, and the node has no `disk` rule: the machine shows no disk"),
        ] {
            let outcome = outcome(&Storage { wipe: true, ..Storage::default() }, &disks(holdings), false);
            assert!(outcome.starts_with(expected), "{outcome}");
        }
        let data = vec![DataDisk { disk: rule("serial", "S0"), mount: "/srv".parse().unwrap() }];
        assert_eq!(outcome(&Storage { data, ..Storage::default() }, &disks([Nothing, Nothing]), false), "write sdb");
    }

    #[test]
    fn a_named_disk_keeps_its_data_unless_it_is_to_be_wiped() {
        let named = |wipe| Storage { disk: rule("serial", "S0"), wipe, ..Storage::default() };
        let refusal = outcome(&named(false), &disks([data(), Holding::Nothing]), true);
        assert!(refusal.contains("`wipe = true`") && refusal.contains("\n  sdb: 960 GB"), "{refusal}");
        assert_eq!(outcome(&named(true), &disks([data()]), false), "write sda");
        assert!(outcome(&named(true), &disks([Holding::BootMedium]), true).starts_with("no disk fits"));
        assert_eq!(outcome(&named(true), &disks([KILN]), false), "start sda");
        assert_eq!(outcome(&named(true), &disks([data(), KILN]), false), "start sdb");
        assert_eq!(outcome(&named(false), &disks([KILN]), true), "write sda");
    }

    #[test]
    fn a_data_disk_is_never_the_system_disk_and_never_a_guess() {
        let found = |key, value| {
            let data = vec![DataDisk { disk: rule(key, value), mount: "/srv".parse().unwrap() }];
            let disks = disks([KILN, self::data(), Holding::Nothing]);
            Storage { data, ..Storage::default() }.data_disks(&disks, "sda").map(|found| found[0].name.clone()).ok()
        };
        assert_eq!(found("size", "< 1TB").unwrap(), "sdb");
        assert_eq!([found("serial", "S0"), found("model", "*")], [None, None]);
        for text in ["/data", "/var", "/var/lib/", "/var/lib/etcd", "/srv/../etc", "srv"] {
            assert!(text.parse::<MountPoint>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn nothing_is_written_over_without_leave(
            kinds in vec(0..5_usize, 0..4), named in 0..5_usize, wipe: bool, replaces: bool,
        ) {
            let all = [Holding::Nothing, Holding::Unfinished, KILN, Holding::BootMedium, data()];
            let disks = disks(kinds.iter().map(|&kind| all[kind].clone()));
            let rules = [Rule::default(), rule("serial", "S0"), rule("serial", "S2"), rule("model", "*"), rule("size", ">1TB")];
            let storage = Storage { disk: rules[named].clone(), wipe, ..Storage::default() };
            if let Ok(Target::Write(disk)) = storage.target(&disks, |_| replaces) {
                prop_assert!(storage.disk.fits(disk));
                prop_assert!(match disk.holds {
                    Holding::Nothing | Holding::Unfinished => true,
                    Holding::Kiln(_) => replaces,
                    Holding::Other(_) => wipe && named > 0,
                    Holding::BootMedium => false,
                }, "{}", disk);
            }
        }
    }
}
