//! SSH for root: by key only, and off without one.

use std::{path::Path, process::Command};

use anyhow::Result;
use kiln_plumbing::{file, process::Run};

use super::systemd::{self, Service};
use crate::agent::{
    node::Node,
    state::{Product, put, remove_if_there},
    text::joined,
};

const UNIT: &str = "ssh.service";
const HOST_KEY: &str = "/var/lib/kiln/ssh/ssh_host_ed25519_key";
const AUTHORIZED_KEYS: &str = "/etc/ssh/authorized_keys";

pub fn configure(node: &Node) -> Result<()> {
    let keys = &node.settings().ssh_keys;
    if keys.is_empty() {
        remove_if_there(AUTHORIZED_KEYS)?;
        return systemd::stop(UNIT);
    }
    if !Path::new("/usr/sbin/sshd").exists() {
        node.progress.note("ssh", Err(anyhow::anyhow!("the metadata has SSH keys, and the image has no sshd")));
        return Ok(());
    }
    let host_key = Product { name: "ssh", inputs: String::new(), files: vec![HOST_KEY.into()] };
    if !host_key.is_current(&node.state) {
        host_key.remove()?;
        file::create_dirs("/var/lib/kiln/ssh")?;
        Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", HOST_KEY]).run()?;
        host_key.seal(&node.state)?;
    }
    put(AUTHORIZED_KEYS, 0o600, joined(keys, "\n") + "\n")?;
    let text = format!("HostKey {HOST_KEY}\nAuthorizedKeysFile {AUTHORIZED_KEYS}\n");
    Service { unit: UNIT, files: vec![("/etc/ssh/sshd_config.d/00-kiln.conf", 0o644, text)] }.run()
}
