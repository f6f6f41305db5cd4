//! Builds the static `kiln-node` that `kiln` carries, and fingerprints the code whose results are cached.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const AGENT_SOURCES: [&str; 5] = ["firstboot", "plumbing", "spec", "Cargo.toml", "Cargo.lock"];
const BUILT_IN_DATA: [&str; 3] = ["addons", "layers", "profiles"];
const CACHED_CODE: [&str; 8] = [
    "builder/src/bake",
    "builder/src/format",
    "builder/src/media",
    "builder/src/sandbox",
    "builder/src/tree",
    "plumbing/src",
    "spec/src",
    "Cargo.lock",
];

fn main() {
    let workspace = variable("CARGO_MANIFEST_DIR").parent().expect("the builder lies in the workspace").to_owned();
    for path in AGENT_SOURCES.iter().chain(&BUILT_IN_DATA).chain(&CACHED_CODE) {
        println!("cargo::rerun-if-changed={}", workspace.join(path).display());
    }
    println!("cargo::rustc-env=KILN_NODE_BINARY={}", build_agent(&workspace).display());
    println!("cargo::rustc-env=KILN_CODE_FINGERPRINT={:016x}", fingerprint(&workspace));
}

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")).into()
}

fn build_agent(workspace: &Path) -> PathBuf {
    let profile = if env::var("PROFILE").as_deref() == Ok("release") { "agent" } else { "agent-dev" };
    // OUT_DIR is TARGET/PROFILE/build/kiln/HASH/out. One folder for all hashes lets clippy and tests share the work.
    let target_dir = variable("OUT_DIR").ancestors().nth(4).expect("cargo's layout").join("agent");
    let cargo_home = env::var_os("CARGO_HOME").map_or_else(|| variable("HOME").join(".cargo"), PathBuf::from);
    let mut flags =
        vec!["-Ctarget-feature=+crt-static".to_owned(), format!("--remap-path-prefix={}=/cargo", cargo_home.display())];
    if profile == "agent" {
        // It is stripped and aborts on a panic, so nothing walks its stack.
        flags.push("-Cforce-unwind-tables=no".to_owned());
    }
    let status = Command::new(variable("CARGO"))
        .current_dir(workspace)
        .args(["build", "--package", "kiln-node", "--profile", profile, "--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo starts");
    assert!(status.success(), "kiln-node does not build");
    target_dir.join(TARGET).join(profile).join("kiln-node")
}

fn fingerprint(workspace: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    let entries = CACHED_CODE.iter().flat_map(|path| walkdir::WalkDir::new(workspace.join(path)).sort_by_file_name());
    for entry in entries.map(|entry| entry.expect("the sources can be listed")) {
        if entry.file_type().is_file() {
            fs::read(entry.path()).expect("the sources can be read").hash(&mut hasher);
        }
    }
    hasher.finish()
}
