//! Answers the requests of [`kiln_spec::api`].

pub mod answering;
mod logs;
pub mod status;
mod support;

use std::{
    fs::File,
    io,
    net::{Ipv4Addr, Ipv6Addr, TcpListener},
    thread,
};

use anyhow::{Context, Result, bail};
use kiln_plumbing::{
    file,
    pki::{Authority, Claim},
    wire::{Exchange, Server},
};
use kiln_spec::{
    api::{AdminCertificate, PORT, Reason, Request, Subject, Testimony},
    status::Standing,
};
use serde_json::Value;
use tempfile::TempDir;
use time::{Duration, OffsetDateTime};

use self::answering::{member, reply};
use super::{
    addons, change,
    cluster::{
        admission, backup, leave,
        lock::{self, OPERATOR},
        record,
    },
    effects, gpu,
    node::{Agent, Node},
    progress::say,
};

pub fn start(agent: &'static Agent) -> Result<()> {
    backup::sweep()?;
    let server = Server::new(&agent.node().metadata.identity)?;
    // The first takes both families, unless the kernel has no IPv6.
    let listener =
        TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT)).or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)));
    let listener = listener.with_context(|| format!("cannot listen on port {PORT}"))?;
    thread::spawn(move || server.serve(&listener, |request, exchange| answer(&agent.node(), request, exchange)));
    Ok(())
}

fn answer(node: &Node, request: Request, exchange: &mut Exchange) -> Result<Value> {
    let caller = exchange.caller.clone();
    let audit = |what: &str| say(format_args!("{caller} asks to {what}"));
    match request {
        Request::Status => reply(Ok(status::gather(node))),
        Request::Logs(query) => reply(logs::send(&query, exchange)),
        Request::Support => reply(support::send(node, exchange)),
        Request::Addresses => reply(node.keys().map(|_| node.state.read(|state| state.addresses.clone()))),
        Request::Record => reply(member(node).map(|(_, record)| record)),
        Request::Plan(settings) => reply(Ok(effects::plan(&node.metadata.settings, &settings))),
        Request::Lock { lock, revision } => reply(record::lock(node, &member(node)?.0, &lock, revision)),
        Request::Unlock { token } => reply(lock::release(&member(node)?.0, &OPERATOR, &token)),
        Request::Apply(settings) => {
            audit(&format!("apply generation {}", settings.generation));
            reply(exchange.work(|_| change::apply(node, *settings)))
        }
        Request::Confirm { generation } => reply(change::confirm(node.agent, generation)),
        Request::Commit(commit) => reply(exchange.work(|_| record::commit(node, &member(node)?.0, *commit))),
        Request::Addons => reply(addons::store::packed(node, &member(node)?.0)),
        Request::SetAddons { token, addons, purge } => {
            audit("change the addons");
            reply(exchange.work(|_| addons::store::replace(&member(node)?.0, &token, &addons, purge)))
        }
        Request::Remove { token, node: name, revision, force } => {
            audit(&format!("remove {name}"));
            reply(
                exchange.work(|report| leave::remove(node, &member(node)?.0, &token, (&name, revision), force, report)),
            )
        }
        Request::Leave => {
            audit("leave the cluster");
            let leave = || node.set_standing(Standing::Removed).and_then(|()| leave::stay_down(node));
            reply(exchange.work(|_| node.between_passes(leave)))
        }
        Request::Backup => {
            audit("back etcd up");
            let folder = backup::scratch()?;
            exchange.work(|_| backup::save(node, folder.path()))?;
            io::copy(
                &mut io::BufReader::with_capacity(1 << 16, file::open(folder.path().join(backup::SNAPSHOT))?),
                &mut exchange.sink(),
            )?;
            Ok(Value::Null)
        }
        Request::StandDown => {
            audit("stand down");
            reply(exchange.work(|_| backup::stand_down(node)))
        }
        Request::CheckSnapshot => {
            let folder = receive_snapshot(exchange)?;
            reply(exchange.work(|_| backup::unpack(node, folder.path())))
        }
        Request::Restore { force } => {
            audit("restore etcd");
            let folder = receive_snapshot(exchange)?;
            reply(exchange.work(|_| backup::restore(node, folder.path(), force)))
        }
        Request::AdminCertificate { public_key } => {
            audit("administer Kubernetes");
            reply(administrator(node, exchange, &public_key))
        }
        Request::Upgrade(request) => super::upgrade::answer(node, request, exchange),
        Request::Testimony | Request::OwnSettings | Request::KubeletCertificates(_) | Request::GpuPlugin => {
            answer_node(node, request, exchange)
        }
    }
}

fn answer_node(node: &Node, request: Request, exchange: &Exchange) -> Result<Value> {
    let Subject::Node { name, .. } = &exchange.caller else { bail!("only a node may ask this") };
    node.keys()?;
    // Reading the record brings the copy of the node list up to date.
    let cluster = member(node);
    if let Err(refusal) = admission::check(&record::known_roster(node)?, &exchange.caller) {
        // Only the cluster itself can say that a node is not listed.
        let is_final = cluster.is_ok() || refusal.reason == Reason::Removed;
        bail!(if is_final { refusal } else { Reason::Unavailable.because(refusal.message) });
    }
    node.state.update(|state| state.addresses.extend([(name.clone(), exchange.caller_address)]))?;
    if request == Request::Testimony {
        return reply(Ok(Testimony { standing: node.standing(), machine_id: node.machine_id.clone() }));
    }
    let (api, record) = cluster?;
    match request {
        Request::KubeletCertificates(asked) => {
            reply(admission::certify(node, &api, &record, (name, exchange.caller_address), &asked))
        }
        Request::GpuPlugin => reply(gpu::plugin::diagnose(&api.with_patience(5), name.as_str())),
        _ => reply(record::settings_of(&api, &record, name)),
    }
}

fn receive_snapshot(exchange: &mut Exchange) -> Result<TempDir> {
    let folder = backup::scratch()?;
    exchange.receive(&mut File::create(folder.path().join(backup::SNAPSHOT))?)?;
    Ok(folder)
}

fn administrator(node: &Node, exchange: &Exchange, public_key: &str) -> Result<AdminCertificate> {
    let Subject::Operator { name, .. } = &exchange.caller else { bail!("only an operator may ask this") };
    let kubernetes_ca = node.metadata.kubernetes_ca.clone();
    let life = Duration::DAY.min(exchange.caller_expires - OffsetDateTime::now_utc());
    let ca = Authority::open(&kubernetes_ca, &node.keys()?.kubernetes_ca_key)?;
    Ok(AdminCertificate { certificate: ca.sign(&Claim::administrator(name, life), public_key)?, kubernetes_ca })
}
