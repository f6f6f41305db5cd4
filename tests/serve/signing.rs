//! Secure Boot's signatures, checked by sbverify and OpenSSL.

use std::{fs, process::Command};

use kiln::release::Repository;
use kiln_plumbing::process::Run;
use kiln_spec::{
    record::{Record, field},
    release::ENROLMENT,
};
use uuid::uuid;

use crate::{image, site::Site, tools};

#[test]
fn a_build_signs_with_the_key_that_its_lock_names_and_stays_reproducible() {
    let site = Site::new();
    let kiln =
        |arguments: &str| site.kiln(&format!("{arguments} --repo images")).run().map_err(|error| error.to_string());
    Command::new("cp")
        .args(["-r", "probe", "test.lock"])
        .arg(site.at(""))
        .current_dir(image::repository().with_file_name(""))
        .run()
        .unwrap();
    let profile = fs::read_to_string(image::repository().with_file_name("test.toml")).unwrap();
    let write = |keys: &str| {
        let settings = format!("[secure_boot]\nkeys = '{keys}'\nenroll = true\nalso_trust = ['other/db.cer']\n");
        fs::write(site.at("test.toml"), profile.clone() + &settings).unwrap();
    };
    write("secure-boot");
    assert!(kiln("check test.toml").unwrap_err().contains("kiln keygen --secure-boot"));
    kiln("keygen --secure-boot").unwrap();
    kiln("keygen --secure-boot other").unwrap();
    assert!(kiln("keygen --secure-boot").unwrap_err().contains("left alone"));
    // Only these two need the mirrors.
    let connected = |arguments: &str| {
        let mut kiln = Command::new(env!("CARGO_BIN_EXE_kiln"));
        kiln.current_dir(site.at("")).args(arguments.split(' ')).args(["--repo", "images"]).run().unwrap()
    };
    connected("lock test.toml");
    assert_eq!(connected("build test.toml --format pxe"), kiln("build test.toml --format pxe --offline").unwrap());

    let repository = Repository::open(&site.at("images")).unwrap();
    let release = repository.find(image::IMAGE).unwrap();
    let stored = |blob| release.content(blob).path().unwrap().to_owned();
    let installer = repository.medium(&release, "pxe").join("installer.efi");
    let verify = |keys: &str, program| {
        tools::command("sbverify").arg("--cert").arg(site.at(keys).join("db.crt")).arg(program).run()
    };
    for program in [stored(release.manifest.uki), stored(release.manifest.bootloader), installer] {
        verify("secure-boot", program.clone()).unwrap();
        assert!(verify("other", program).is_err());
    }
    let mut altered = release.content(release.manifest.uki).read().unwrap();
    altered[1 << 20] ^= 1;
    fs::write(site.at("altered.efi"), altered).unwrap();
    assert!(verify("secure-boot", site.at("altered.efi")).is_err());

    let update = |name| release.content(release.manifest.extras[name]).read().unwrap();
    let [platform, exchange, db] = ENROLMENT.map(update);
    check_update(&site, "PK", &platform, "PK", &["secure-boot/PK.cer"]);
    check_update(&site, "KEK", &exchange, "PK", &["secure-boot/KEK.cer"]);
    check_update(&site, "db", &db, "KEK", &["secure-boot/db.cer", "other/db.cer"]);

    let refusal = kiln(&format!("export {} --format pxe --secure-boot-keys other -o www", image::IMAGE)).unwrap_err();
    assert!(refusal.contains("signed by another Secure Boot key"), "{refusal}");
    write("other");
    assert!(kiln("build test.toml").unwrap_err().contains("new: secure boot certificate db"));
    site.kiln(&format!("gc --yes --remove {} --repo images", image::IMAGE))
        .env("KILN_CACHE", site.at("cache"))
        .run()
        .unwrap();
    assert!(!repository.medium(&release, "pxe").exists());
}

/// Does what firmware does with an update of the variable `name`.
fn check_update(site: &Site, name: &str, update: &[u8], signer: &str, certificates: &[&str]) {
    let length = u32::from_le_bytes(field(update, 16).unwrap()) as usize;
    let (time, signature, lists) = (&update[..16], &update[40..16 + length], &update[16 + length..]);
    let vendor = if name == "db" {
        uuid!("d719b2cb-3d3a-4596-a3bc-dad00e67656f")
    } else {
        uuid!("8be4df61-93ca-11d2-aa0d-00e098032b8c")
    };
    let signed = name.encode_utf16().fold(Record::default(), Record::u16).bytes(vendor.to_bytes_le()).u32(0x27);
    fs::write(site.at("signed"), signed.bytes(time).bytes(lists)).unwrap();
    fs::write(site.at("signature"), kiln::secure_boot::pkcs7::wrapped(signature)).unwrap();
    let arguments = format!(
        "smime -verify -binary -inform DER -in signature -content signed -purpose any -CAfile secure-boot/{signer}.crt"
    );
    Command::new("openssl").current_dir(site.at("")).args(arguments.split(' ')).run().unwrap();
    let mut rest = lists;
    for path in certificates {
        let list = rest.split_off(..u32::from_le_bytes(field(rest, 16).unwrap()) as usize).unwrap();
        assert!(list[44..] == site.read(path), "{name} lacks {path}");
    }
    assert_eq!(rest, b"");
}
