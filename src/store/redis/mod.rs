//! The Redis and Valkey store: sending each call to the server that holds its key, exactly once.

mod connections;
pub mod errors;
mod link;
mod routes;
mod script;
pub mod settings;
mod sockets;
mod tls;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::{Value, cmd};

use super::io::{BoxFuture, Io, block_on};
use super::remote::threads::Threads;
use super::remote::{Batching, Call, Failure, Results, Server};
use crate::key::Digest;
use connections::Connections;
use errors::NOT_REDIS;
pub use link::{Connector, Link, Stream};
use routes::Node;
use script::Invocation;
use settings::{Address, Servers, Topology};
pub use sockets::Sockets;

/// Enough to follow a slot that moves twice, and to load the script on the way.
const MAX_ROUNDS: usize = 6;
/// While the server works on one batch, an event loop can work on the answers to another.
const BATCHES_IN_FLIGHT: usize = 4;
/// If an address has two shards behind it, so many keys are all on one once in eight million times.
const KEYS_TO_FIND_SHARDS: usize = 24;
const MARK_KEYS: &str = "for _, key in ipairs(KEYS) do redis.call('HSET', key, '', '') redis.call('PEXPIRE', key, 9000) end";

pub struct Redis {
    connections: Arc<Connections>,
    script_hash: String,
    /// Whether one script can reach any keys. It is false until a probe has shown that.
    is_one_server: AtomicBool,
    /// Until then, a reply that makes no sense shows a wrong address, and not a passing fault.
    has_worked: AtomicBool,
}

/// An invocation that has certainly not run yet.
struct Pending {
    nth: usize,
    /// Set while its slot is on the way to this node.
    asking: Option<Node>,
    needs_script: bool,
}

type Reply = Result<Value, Failure>;

impl Pending {
    async fn receive(&self, link: &mut Link, io: &Io) -> Reply {
        if self.asking.is_some() {
            link.receive(io).await?;
        }
        link.receive(io).await
    }
}

impl Redis {
    pub fn new(servers: Servers, connector: Box<dyn Connector>) -> Redis {
        let script_hash = redis::Script::new(script::SOURCE).get_hash().to_owned();
        let (is_one_server, has_worked) = Default::default();
        let connections = Connections::new(servers, connector);
        Redis { connections, script_hash, is_one_server, has_worked }
    }

    fn servers(&self) -> &Servers {
        &self.connections.servers
    }

    /// Runs the invocations in one round trip to each server, and more only where told to.
    async fn invoke(&self, invocations: &[Invocation], io: &Io) -> Vec<Reply> {
        if matches!(self.servers().topology, Topology::Sentinel(_)) {
            self.connections.follow_failover(io).await;
        }
        let unsettled = Failure::Outage("the cluster keeps redirecting".into());
        let mut replies = vec![Err(unsettled); invocations.len()];
        let all = 0..invocations.len();
        let mut pending: Vec<_> =
            all.map(|nth| Pending { nth, asking: None, needs_script: false }).collect();
        for _ in 0..MAX_ROUNDS {
            let mut batches: Vec<(Node, Vec<Pending>)> = Vec::new();
            for call in std::mem::take(&mut pending) {
                let node = match &call.asking {
                    Some(node) => Ok(node.clone()),
                    None => self.connections.node_for(invocations[call.nth].slot, io).await,
                };
                match node {
                    Ok(node) => match batches.iter_mut().find(|(other, _)| *other == node) {
                        Some((_, batch)) => batch.push(call),
                        None => batches.push((node, vec![call])),
                    },
                    Err(failure) => replies[call.nth] = Err(failure),
                }
            }
            // Every server has its work before any is waited for.
            let mut links = Vec::with_capacity(batches.len());
            for (node, batch) in &batches {
                links.push(self.send(node, batch, invocations, io).await);
            }
            for ((node, batch), mut link) in batches.into_iter().zip(links) {
                for call in batch {
                    let nth = call.nth;
                    let value = match &mut link {
                        Ok(link) => call.receive(link, io).await.map_err(Failure::after_sending),
                        Err(failure) => Err(failure.clone()),
                    };
                    if let Err(failure) = &value {
                        link = Err(failure.clone());
                    }
                    match value
                        .and_then(|value| self.read(value, call, &node, invocations[nth].slot))
                    {
                        Ok(Ok(reply)) => replies[nth] = Ok(reply),
                        Ok(Err(again)) => pending.push(again),
                        Err(failure) => replies[nth] = Err(self.explain(failure, &node)),
                    }
                }
                if let Ok(link) = link {
                    self.connections.free(node, link);
                }
            }
            if pending.is_empty() {
                break;
            }
        }
        replies
    }

    async fn send(
        &self,
        node: &Node,
        batch: &[Pending],
        invocations: &[Invocation],
        io: &Io,
    ) -> Result<Link, Failure> {
        let mut commands = Vec::new();
        // Behind a proxy, each shard has to be given the script.
        let mut scripts_left = if self.is_sharded() { KEYS_TO_FIND_SHARDS } else { 1 };
        for call in batch {
            if call.asking.is_some() {
                cmd("ASKING").write_packed_command(&mut commands);
            }
            let Invocation { keys, calls, .. } = &invocations[call.nth];
            let mut command =
                redis::Cmd::with_capacity(3 + keys.len() + calls.len(), 256 * keys.len());
            let sends_script = call.needs_script && scripts_left > 0;
            scripts_left -= usize::from(sends_script);
            match sends_script {
                true => command.arg("EVAL").arg(script::SOURCE),
                false => command.arg("EVALSHA").arg(&self.script_hash),
            };
            command.arg(keys.len()).arg(keys).arg(calls);
            command.write_packed_command(&mut commands);
        }
        let mut link = self.connections.link_to(node, io).await?;
        link.send(&commands, io).await.map(|()| link).map_err(Failure::after_sending)
    }

    /// The script's reply, or the call again if the server says that it did not run.
    fn read(
        &self,
        value: Value,
        mut call: Pending,
        from: &Node,
        slot: u16,
    ) -> Result<Result<Value, Pending>, Failure> {
        let error = match value {
            Value::BulkString(_) | Value::Array(_) => return Ok(Ok(value)),
            Value::ServerError(error) => error,
            _ => return Err(unexpected_reply()),
        };
        match error.code() {
            "NOSCRIPT" => call.needs_script = true,
            code @ ("MOVED" | "ASK") if self.servers().topology == Topology::Cluster => {
                let target =
                    error.details().and_then(|details| details.split_once(' ')?.1.rsplit_once(':'));
                let (host, port) = target.ok_or_else(unexpected_reply)?;
                let node = routes::node(host, port.parse().map_err(|_| unexpected_reply())?, from);
                call.asking = (code == "ASK").then(|| node.clone());
                if code == "MOVED" {
                    self.connections.note_move(slot, &node);
                }
            }
            _ => return Err((&error).into()),
        }
        Ok(Err(call))
    }

    fn explain(&self, failure: Failure, node: &Node) -> Failure {
        match failure {
            Failure::Misconfigured(why) if why == NOT_REDIS && self.has_worked.load(Relaxed) => {
                Failure::Unanswered(why).at(node)
            }
            failure => failure.at(node),
        }
    }

    /// Whether a script's keys all land where commands for them go. A cluster with one address
    /// refuses such a script, and a sharding proxy sends it to its first key's server.
    fn is_one_server(&self, node: &Node, probes: &[Invocation]) -> Result<bool, Failure> {
        let (keys, io): (Vec<_>, _) =
            (probes.iter().map(|it| &it.keys[0]).collect(), &Io::blocking());
        let mut link = block_on(self.connections.link_to(node, io))?;
        let mark = cmd("EVAL").arg(MARK_KEYS).arg(keys.len()).arg(&keys).clone();
        link.send_blocking(&[mark, cmd("DEL").arg(&keys).clone()])?;
        let (_, found) = (block_on(link.receive(io))?, block_on(link.receive(io))?);
        self.connections.free(node.clone(), link);
        Ok(found == Value::Int(keys.len() as i64))
    }
}

fn unexpected_reply() -> Failure {
    Failure::Misconfigured(NOT_REDIS.into())
}

impl Server for Redis {
    fn apply<'a>(&'a self, calls: &'a [Call], io: &'a Io) -> BoxFuture<'a, Results> {
        Box::pin(async move {
            let groups = calls.chunks(if self.is_sharded() { 1 } else { script::MOST_CALLS });
            let invocation = |calls| Invocation::new(&self.servers().prefix, calls);
            let invocations: Vec<_> = groups.clone().map(invocation).collect();
            let mut results = Vec::with_capacity(calls.len());
            for (reply, calls) in self.invoke(&invocations, io).await.into_iter().zip(groups) {
                let read = |reply| script::results(calls, reply).ok_or_else(unexpected_reply);
                match reply.and_then(read) {
                    Ok(own) => results.extend(
                        own.into_iter().map(|result| result.map_err(|why| why.at(&self.name()))),
                    ),
                    Err(failure) => results.extend(calls.iter().map(|_| Err(failure.clone()))),
                }
            }
            results
        })
    }

    fn batching(&self) -> Batching {
        Batching { max_in_flight: BATCHES_IN_FLIGHT, is_by_key: false }
    }

    fn probe(&self, key: Digest) -> Result<(), Failure> {
        let (slot, io) = (script::slot(key), &Io::blocking());
        self.connections.start_afresh(slot)?;
        let probe = |key| Invocation::probe(&self.servers().prefix, key);
        block_on(self.invoke(&[probe(key)], io)).remove(0)?;
        self.has_worked.store(true, Relaxed);
        let is_one_server = match (&self.servers().topology, self.connections.known_node(slot)) {
            (Topology::Single, Some(node)) => {
                let others: Vec<_> =
                    (0..KEYS_TO_FIND_SHARDS).map(|_| probe(Digest::random())).collect();
                let is_one = self.is_one_server(&node, &others).map_err(|why| why.at(&node))?;
                // A node of a larger cluster is found out now, and not by some keys later.
                let replies = if is_one { Vec::new() } else { block_on(self.invoke(&others, io)) };
                let mut failures = replies.into_iter().filter_map(Result::err);
                failures
                    .find(|it| matches!(it, Failure::Misconfigured(_)))
                    .map_or(Ok(is_one), Err)?
            }
            (topology, _) => *topology != Topology::Cluster,
        };
        self.is_one_server.store(is_one_server, Relaxed);
        Ok(())
    }

    fn is_sharded(&self) -> bool {
        !self.is_one_server.load(Relaxed)
    }

    fn same_shard(&self, one: Digest, other: Digest) -> bool {
        let node = |key| self.connections.known_node(script::slot(key));
        self.servers().topology != Topology::Cluster || node(one) == node(other)
    }

    fn needs_python(&self) -> bool {
        self.connections.connector.needs_python()
    }

    fn threads(&self) -> &'static dyn Threads {
        self.connections.connector.threads()
    }

    fn timeout(&self) -> Duration {
        self.connections.connector.timeout()
    }

    fn name(&self) -> String {
        self.servers().seeds.iter().map(Address::to_string).collect::<Vec<_>>().join(",")
    }

    fn describe(&self) -> String {
        let Servers { seeds, prefix, db, .. } = self.servers();
        seeds.iter().fold(format!("{prefix} {db}"), |text, seed| format!("{text} {seed}"))
    }
}
