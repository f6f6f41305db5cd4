//! The daemon that plays a cluster's surroundings: switch, router, DHCP, DNS and load balancer.
//!
//! All of it lives in the cluster's network namespace. The way out is slirp4netns, which makes ordinary connections
//! from the host, so the host needs no link, rule or sysctl.

use std::{
    fmt::Write as _,
    fs::{self, File},
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kiln_plumbing::process::{self, Run};

use super::{
    daemon::{self, Daemon, Life, Role},
    namespace,
    network::Network,
    port::{self, BRIDGE},
    relay::Relay,
    store,
};

/// In the switch's folder: the [`Network`] that it runs.
const NETWORK: &str = "network.json";

const UPLINK: &str = "uplink";

/// Between the switch and slirp4netns. It is kept for benchmarks, and no cluster file is likely to use it.
const UPLINK_SUBNET: &str = "198.19.255.0/24";

/// Where slirp4netns passes questions to the host's resolver.
const UPLINK_DNS: &str = "198.19.255.3";

pub fn required_tools(network: &Network) -> Vec<Result<()>> {
    let mut checks = vec![process::require("ip", "iproute2", "to build the cluster's network")];
    if needs_dnsmasq(network) {
        checks.push(process::require("dnsmasq", "dnsmasq-base", "to give nodes DHCP and DNS"));
    }
    if !network.isolated {
        checks.push(process::require("slirp4netns", "slirp4netns", "to let nodes reach out"));
        checks.push(process::require("nft", "nftables", "to let nodes reach out"));
    }
    checks
}

fn needs_dnsmasq(network: &Network) -> bool {
    !network.isolated || network.hosts.values().any(|host| host.leased) || !network.names.is_empty()
}

/// Has `switch` run `network`. Machines keep running while it is replaced.
pub fn start(switch: &Daemon, network: &Network, namespace: &File) -> Result<()> {
    let path = switch.0.join(NETWORK);
    if switch.is_running()? && store::load(&path)?.as_ref() == Some(network) {
        return Ok(());
    }
    switch.stop()?;
    store::save(&path, network)?;
    switch.start(Role::Switch, Some(namespace), &[]).context("cannot start the cluster's network")
}

pub fn serve(folder: &Path) -> Result<()> {
    let life = Life::begin(folder)?;
    let network: Network = store::load(&folder.join(NETWORK))?.context("the switch has no plan")?;
    let listen =
        |address: SocketAddr| TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"));
    let doors = network.forwards.iter().map(|(to, port)| Ok((listen((Ipv4Addr::LOCALHOST, *port).into())?, *to)));
    let doors = doors.collect::<Result<Vec<_>>>()?;
    let mut helpers = Vec::from_iter((!network.isolated).then(start_uplink).transpose()?);

    namespace::enter_network(io::stdin())?;
    build_bridge(&network)?;
    if let Some(uplink) = helpers.first_mut() {
        route_out(uplink)?;
    }
    if needs_dnsmasq(&network) {
        helpers
            .push(daemon::spawn_tied(Command::new("dnsmasq").args(dnsmasq_arguments(&network)).stdout(Stdio::null()))?);
    }
    for (listener, to) in doors {
        Relay { targets: vec![to], hairpin: true }.serve(listener);
    }
    if let Some(balancer) = &network.balancer {
        Relay { targets: balancer.targets.clone(), hairpin: balancer.hairpin }.serve(listen(balancer.address)?);
    }
    Life::say_ready();
    let asked = life.must_end(&helpers.iter().collect::<Vec<_>>())?;
    for mut helper in helpers {
        helper.kill()?;
        helper.wait()?;
    }
    ensure!(asked, "a program of the cluster's network ended");
    Ok(())
}

/// An earlier switch may have left the bridge, with machines on it.
fn build_bridge(network: &Network) -> Result<()> {
    if port::ip(&format!("link show {BRIDGE}")).is_err() {
        port::ip(&format!("link add {BRIDGE} address 02:6b:69:6c:6e:00 type bridge mcast_snooping 0"))?;
    }
    let mut commands = format!("link set lo up\nlink set {BRIDGE} up\naddress flush dev {BRIDGE} scope global");
    for address in &network.router {
        let flags = if address.addr().is_ipv6() { "nodad" } else { "" };
        write!(commands, "\naddress replace {address} dev {BRIDGE} {flags}")?;
    }
    port::ip(&commands)?;
    // A plain switch, and a router between the nodes' subnets. Not every kernel has each of these.
    let sysctls = [
        ("ipv4/ip_forward", "1"),
        ("ipv6/conf/all/forwarding", "1"),
        ("bridge/bridge-nf-call-iptables", "0"),
        ("bridge/bridge-nf-call-ip6tables", "0"),
    ];
    for (path, value) in sysctls.map(|(name, value)| (Path::new("/proc/sys/net").join(name), value)) {
        if path.exists() {
            fs::write(&path, value).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}

fn start_uplink() -> Result<Child> {
    let mut command = Command::new("slirp4netns");
    command.args(["--configure", "--disable-host-loopback", "--cidr", UPLINK_SUBNET, "--netns-type=path"]);
    daemon::spawn_tied(command.args(["/proc/self/fd/0", UPLINK]).stdout(Stdio::null()))
}

fn route_out(uplink: &mut Child) -> Result<()> {
    while !fs::read_to_string("/proc/thread-self/net/route")?.contains(UPLINK) {
        ensure!(uplink.try_wait()?.is_none(), "slirp4netns cannot open the way out\nhint: --isolated does without");
        thread::sleep(Duration::from_millis(10));
    }
    let rules = format!(
        "flush ruleset\ntable ip kiln {{\nchain out {{\ntype nat hook postrouting priority srcnat\n\
         oifname {UPLINK} masquerade\n}}\n}}\n"
    );
    Command::new("nft").args(["-f", "-"]).run_with_input(rules.as_bytes()).map(drop)
}

fn dnsmasq_arguments(network: &Network) -> Vec<String> {
    // A change of user or group would untie it from this process.
    let fixed = "--keep-in-foreground --user=root --group=root --pid-file= --conf-file=/dev/null --log-facility=- \
                 --no-hosts --no-resolv --leasefile-ro --dhcp-authoritative --no-ping";
    let mut arguments: Vec<String> = fixed.split_whitespace().map(str::to_owned).collect();
    if !network.isolated {
        arguments.push(format!("--server={UPLINK_DNS}"));
    }
    for (name, address) in &network.names {
        arguments.extend([format!("--host-record={name},{address}"), format!("--local=/{name}/")]);
    }
    let leases = network.hosts.values().filter(|host| host.leased);
    arguments.extend(leases.clone().map(|host| format!("--dhcp-host={},{}", host.mac, host.address.addr())));
    if let Some(subnet) = leases.map(|host| host.address).next() {
        arguments.push(format!("--dhcp-range={},static,{},12h", subnet.network(), subnet.netmask()));
        let router: Option<IpAddr> = network.router_of(subnet);
        arguments.extend(
            router.iter().flat_map(|ip| ["router", "dns-server"].map(|it| format!("--dhcp-option=option:{it},{ip}"))),
        );
    }
    arguments
}
