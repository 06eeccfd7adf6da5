//! The Redis and Valkey store: sending each call to the server that holds its key, exactly once.

mod link;
mod routes;
mod script;
pub mod settings;
mod tls;

use std::time::{Duration, Instant};

use redis::{Value, cmd};

use super::io::{BoxFuture, Io, block_on};
use super::lock::PerProcess;
use super::remote::threads::Threads;
use super::remote::{Batching, Call, Failure, Results, Server};
use crate::key::Digest;
pub use link::{Connector, Link, Sockets, Stream};
use routes::{Node, Routes};
use script::Invocation;
use settings::{Address, Servers, Topology};

/// Enough to follow a slot that moves twice, and to load the script on the way.
const MAX_ROUNDS: usize = 6;
/// While the server works on one batch, an event loop can work on the answers to another.
const BATCHES_IN_FLIGHT: usize = 4;
const DISCOVERY_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Redis {
    servers: Servers,
    connector: Box<dyn Connector>,
    script_hash: String,
    routes: PerProcess<Routes>,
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
        Redis { servers, connector, script_hash, routes: PerProcess::default() }
    }

    /// Runs the invocations in one round trip to each server, and more only where told to.
    async fn invoke(&self, invocations: &[Invocation], io: &Io) -> Vec<Reply> {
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
                    None => self.node_for(invocations[call.nth].slot, io).await,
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
                        Err(failure) => replies[nth] = Err(failure.at(&node)),
                    }
                }
                if let Ok(link) = link {
                    let _surplus = self.routes.with(|routes| routes.keep(node, link));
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
        let mut has_script = false;
        for call in batch {
            if call.asking.is_some() {
                cmd("ASKING").write_packed_command(&mut commands);
            }
            let Invocation { keys, request, overrides, .. } = &invocations[call.nth];
            let mut command = redis::Cmd::with_capacity(4 + 2 * keys.len(), 192 + request.len());
            match call.needs_script && !std::mem::replace(&mut has_script, true) {
                true => command.arg("EVAL").arg(script::SOURCE),
                false => command.arg("EVALSHA").arg(&self.script_hash),
            };
            command.arg(keys.len()).arg(keys).arg(request).arg(overrides);
            command.write_packed_command(&mut commands);
        }
        if self.connector.needs_python() {
            io.on_a_thread().await;
        }
        let mut link = match self.idle_link(node) {
            Some(link) => link,
            None => {
                io.on_a_thread().await;
                self.connector.connect(node, false)?
            }
        };
        link.send(&commands, io).await.map(|()| link).map_err(Failure::after_sending)
    }

    fn idle_link(&self, node: &Node) -> Option<Link> {
        let mut idle = std::iter::from_fn(|| self.routes.with(|routes| routes.take(node)));
        idle.find_map(|mut link| link.stream.is_idle().then_some(link))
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
            code @ ("MOVED" | "ASK") if self.servers.topology == Topology::Cluster => {
                let target =
                    error.details().and_then(|details| details.split_once(' ')?.1.rsplit_once(':'));
                let (host, port) = target.ok_or_else(unexpected_reply)?;
                let node = routes::node(host, port.parse().map_err(|_| unexpected_reply())?, from);
                call.asking = (code == "ASK").then(|| node.clone());
                if code == "MOVED" {
                    self.routes.with(|routes| routes.assign(slot..=slot, &node));
                }
            }
            _ => return Err(link::server_failure(&error)),
        }
        Ok(Err(call))
    }

    async fn node_for(&self, slot: u16, io: &Io) -> Result<Node, Failure> {
        if let Some(node) = self.routes.with(|routes| routes.node_for(slot)) {
            return Ok(node);
        }
        // After a fork, or until a seed answers. Once one has kept the caller waiting, the rest
        // are left to the probe.
        io.on_a_thread().await;
        let start = Instant::now();
        let seeds = self.servers.seeds.iter().take_while(|_| start.elapsed() < DISCOVERY_TIMEOUT);
        self.discover(seeds, None)?;
        let node = self.routes.with(|routes| routes.node_for(slot));
        node.ok_or_else(|| Failure::Outage(format!("no server of the cluster has slot {slot}")))
    }

    /// Asks `sources` in turn where the keys are.
    fn discover<'a>(
        &self,
        sources: impl Iterator<Item = &'a Address>,
        in_doubt: Option<&Node>,
    ) -> Result<(), Failure> {
        let mut failure = Failure::Outage("there is no server to ask".into());
        for source in sources {
            match routes::discover(&*self.connector, &self.servers.topology, source) {
                Ok(owners) => {
                    let _stale_links = self.routes.with(|routes| routes.replace(owners, in_doubt));
                    return Ok(());
                }
                Err(latest) if matches!(failure, Failure::Outage(_)) => failure = latest.at(source),
                Err(_) => {}
            }
        }
        Err(failure)
    }
}

fn unexpected_reply() -> Failure {
    Failure::Misconfigured("its reply was not understood".into())
}

impl Server for Redis {
    fn apply<'a>(&'a self, calls: &'a [Call], io: &'a Io) -> BoxFuture<'a, Results> {
        Box::pin(async move {
            let invocations: Vec<_> =
                calls.iter().map(|call| Invocation::new(&self.servers.prefix, call)).collect();
            let replies = self.invoke(&invocations, io).await.into_iter().zip(calls);
            replies
                .map(|(reply, call)| script::result(call, reply?).ok_or_else(unexpected_reply)?)
                .collect()
        })
    }

    fn batching(&self) -> Batching {
        Batching { max_in_flight: BATCHES_IN_FLIGHT, is_by_key: false }
    }

    fn probe(&self, key: Digest) -> Result<(), Failure> {
        let mut sources = self.servers.seeds.clone();
        if self.servers.topology == Topology::Cluster {
            self.routes.with(|routes| sources.extend(routes.nodes().cloned()));
        }
        // The server that is in doubt is asked last, since it may keep us waiting.
        let in_doubt = self.routes.with(|routes| routes.node_for(script::slot(key)));
        sources.sort_by_key(|source| Some(source) == in_doubt.as_deref());
        let discovered = self.discover(sources.iter(), in_doubt.as_ref());
        if in_doubt.is_none() {
            discovered?;
        }
        let probe = [Invocation::probe(&self.servers.prefix, key)];
        block_on(self.invoke(&probe, &Io::blocking())).remove(0).map(drop)
    }

    fn is_sharded(&self) -> bool {
        self.servers.topology == Topology::Cluster
    }

    fn same_shard(&self, one: Digest, other: Digest) -> bool {
        !self.is_sharded() || {
            let slots = [script::slot(one), script::slot(other)];
            self.routes.with(|routes| routes.node_for(slots[0]) == routes.node_for(slots[1]))
        }
    }

    fn needs_python(&self) -> bool {
        self.connector.needs_python()
    }

    fn threads(&self) -> &'static dyn Threads {
        self.connector.threads()
    }

    fn timeout(&self) -> Duration {
        self.connector.timeout()
    }

    fn name(&self) -> String {
        self.servers.seeds.iter().map(Address::to_string).collect::<Vec<_>>().join(",")
    }

    fn describe(&self) -> String {
        let Servers { seeds, prefix, db, .. } = &self.servers;
        seeds.iter().fold(format!("{prefix} {db}"), |text, seed| format!("{text} {seed}"))
    }
}
