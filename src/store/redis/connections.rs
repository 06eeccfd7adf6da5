//! Finding the server that holds a slot, and getting a connection to it.
//!
//! Whatever has to connect does so in the background. A caller waits for that no longer than the
//! time-out, and the result is kept for later callers if it comes after that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::{Connector, Link};
use super::routes::{self, Found, Node, Routes};
use super::settings::{Address, Servers, Topology};
use crate::clock;
use crate::store::io::Io;
use crate::store::lock::PerProcess;
use crate::store::remote::Failure;
use crate::store::remote::threads::{HANDSHAKE_TIMEOUT, Handover, within};

/// Once a server has kept a caller waiting for this long, the other seeds are left to the probe.
const DISCOVERY_TIMEOUT: Duration = Duration::from_millis(50);
/// How often a caller that waits for a new connection looks for one that another has freed.
const LOOK_EVERY: Duration = Duration::from_millis(2);

pub struct Connections {
    pub servers: Servers,
    pub connector: Box<dyn Connector>,
    routes: PerProcess<Routes>,
}

/// Counts as one of the handshakes under way, until it is dropped.
struct Handshake(Arc<Connections>);

impl Drop for Handshake {
    fn drop(&mut self) {
        self.0.routes.with(Routes::end_handshake);
    }
}

impl Connections {
    pub fn new(servers: Servers, connector: Box<dyn Connector>) -> Arc<Connections> {
        Arc::new(Connections { servers, connector, routes: PerProcess::default() })
    }

    pub fn known_node(&self, slot: u16) -> Option<Node> {
        self.routes.with(|routes| routes.node_for(slot))
    }

    pub fn note_move(&self, slot: u16, to: &Node) {
        self.routes.with(|routes| routes.assign(slot..=slot, to));
    }

    pub async fn node_for(self: &Arc<Self>, slot: u16, io: &Io) -> Result<Node, Failure> {
        if let Some(node) = self.known_node(slot) {
            return Ok(node);
        }
        // After a fork, or until a seed answers.
        io.on_a_thread().await;
        self.discover_for_a_caller()?;
        let no_owner = || Failure::Outage(format!("no server of the cluster has slot {slot}"));
        self.known_node(slot).ok_or_else(no_owner)
    }

    /// An idle connection, or else whichever comes first: a new one, or one that is freed.
    pub async fn link_to(self: &Arc<Self>, node: &Node, io: &Io) -> Result<Link, Failure> {
        if self.connector.needs_python() {
            io.on_a_thread().await;
        }
        if let Some(link) = self.idle_link(node) {
            return Ok(link);
        }
        io.on_a_thread().await;
        let (since, handover) = (clock::uptime(), Handover::new());
        let freed = self.connect_or_wait(node, &handover);
        let link = match (freed, handover.leave()) {
            (Ok(None), Some(made)) => made,
            (freed, made) => {
                self.keep(node, made);
                freed?.ok_or_else(Failure::timed_out)
            }
        };
        link.map_err(|failure| match failure {
            // The connections that there are still work, so the server is not given up.
            Failure::Outage(why) if self.routes.with(|routes| routes.has_answered(node, since)) => {
                Failure::Unserved(format!("no further connection: {why}"))
            }
            failure => failure,
        })
    }

    /// Returns a connection that was freed, or `None` once the time is up or `handover` is ready.
    fn connect_or_wait(
        self: &Arc<Self>,
        node: &Node,
        handover: &Arc<Handover<Result<Link, Failure>>>,
    ) -> Result<Option<Link>, Failure> {
        let (threads, start, mut is_connecting) = (self.connector.threads(), Instant::now(), false);
        while !handover.is_ready() && start.elapsed() < self.connector.timeout() {
            if let Some(link) = self.idle_link(node) {
                return Ok(Some(link));
            }
            if !is_connecting && self.routes.with(Routes::try_begin_handshake) {
                let (handshake, node, handover) =
                    (Handshake(self.clone()), node.clone(), handover.clone());
                let connect = move || {
                    let this = &{ handshake }.0;
                    this.keep(&node, handover.give(this.connector.connect(&node, false)));
                };
                is_connecting = true;
                threads.start(Box::new(connect), Duration::ZERO)?;
            }
            threads.sleep((start.elapsed() / 4).clamp(LOOK_EVERY / 20, LOOK_EVERY))?;
        }
        Ok(None)
    }

    /// For a connection whose replies have all been read.
    pub fn free(&self, node: Node, link: Link) {
        let _surplus = self.routes.with(|routes| {
            routes.note_answer(&node, clock::uptime());
            routes.keep(node, link)
        });
    }

    /// For a new connection that no caller is waiting for.
    fn keep(&self, node: &Node, made: Option<Result<Link, Failure>>) {
        if let Some(Ok(link)) = made {
            let _surplus = self.routes.with(|routes| routes.keep(node.clone(), link));
        }
    }

    fn idle_link(&self, node: &Node) -> Option<Link> {
        let mut idle = std::iter::from_fn(|| self.routes.with(|routes| routes.take(node)));
        idle.find_map(|mut link| link.stream.is_idle().then_some(link))
    }

    /// Finds the slot's server anew, and connects to it. It is for a thread in the background.
    pub fn start_afresh(self: &Arc<Self>, slot: u16) -> Result<(), Failure> {
        let mut sources = self.seeds();
        if self.servers.topology == Topology::Cluster {
            let known: Vec<_> = self.routes.with(|routes| routes.nodes().cloned().collect());
            sources.retain(|seed| !known.contains(seed));
            sources.extend(known);
        }
        // The server that is in doubt is asked last, since it may keep us waiting.
        let in_doubt = self.known_node(slot);
        sources.sort_by_key(|source| Some(source) == in_doubt.as_deref());
        let (timeout, count) = (self.connector.timeout(), sources.len());
        let wait = |nth| if nth + 1 < count { timeout } else { timeout + HANDSHAKE_TIMEOUT };
        let timed = sources.into_iter().enumerate().map(|(nth, source)| (source, wait(nth)));
        let discovered = self.discover(timed, in_doubt.as_ref());
        let Some(node) = self.known_node(slot) else { return discovered };
        let link = self.connector.connect(&node, false).map_err(|failure| failure.at(&node))?;
        self.keep(&node, Some(Ok(link)));
        Ok(())
    }

    /// Looks for news from the sentinels. After a planned failover the old master goes on taking
    /// writes for many seconds, and they are lost.
    pub async fn follow_failover(self: &Arc<Self>, io: &Io) {
        if self.connector.needs_python() {
            io.on_a_thread().await;
        }
        match self.routes.with(|routes| routes.take_watch_if_due(clock::uptime())) {
            None => {}
            Some(Some(mut watch)) => {
                if watch.stream.is_idle() {
                    let _older =
                        self.routes.with(|routes| routes.watch(Some(watch), clock::uptime()));
                } else {
                    io.on_a_thread().await;
                    // With no sentinel to ask, calls go on to the master that is known.
                    _ = self.discover_for_a_caller();
                }
            }
            Some(None) => {
                let (this, timeout) = (self.clone(), self.connector.timeout());
                let ask = move || {
                    _ = this.discover(this.seeds().into_iter().map(|seed| (seed, timeout)), None)
                };
                _ = self.connector.threads().start(Box::new(ask), Duration::ZERO);
            }
        }
    }

    /// The one that answered last comes first, so that a silent one costs no time-out.
    fn seeds(&self) -> Vec<Address> {
        let (mut seeds, last) =
            (self.servers.seeds.clone(), self.routes.with(|it| it.source.clone()));
        seeds.sort_by_key(|seed| Some(seed) != last.as_ref());
        seeds
    }

    fn discover_for_a_caller(self: &Arc<Self>) -> Result<(), Failure> {
        let (start, timeout) = (Instant::now(), self.connector.timeout());
        let seeds = self.seeds().into_iter().take_while(|_| start.elapsed() < DISCOVERY_TIMEOUT);
        self.discover(seeds.map(|seed| (seed, timeout)), None)
    }

    /// Asks `sources` in turn where the keys are, and waits for each as long as is given with it.
    fn discover(
        self: &Arc<Self>,
        sources: impl Iterator<Item = (Address, Duration)>,
        in_doubt: Option<&Node>,
    ) -> Result<(), Failure> {
        let mut failure = Failure::Outage("there is no server to ask".into());
        for (source, wait) in sources {
            let (this, later, asked) = (self.clone(), self.clone(), source.clone());
            let ask = move || routes::discover(&*this.connector, &this.servers.topology, &asked);
            let late = move |found: Result<Found, _>| _ = found.map(|it| later.adopt(it, None));
            let found = match self.servers.topology {
                Topology::Single => Some(ask()),
                _ => within(self.connector.threads(), wait, ask, late)?,
            };
            match found.unwrap_or(Err(Failure::timed_out())) {
                Ok(found) => {
                    self.adopt(found, in_doubt);
                    return Ok(());
                }
                Err(latest) if failure.outage().is_some() => failure = latest.at(&source),
                Err(_) => {}
            }
        }
        Err(failure)
    }

    fn adopt(&self, found: Found, in_doubt: Option<&Node>) {
        let _stale_links =
            self.routes.with(|routes| routes.replace(found, in_doubt, clock::uptime()));
    }
}
