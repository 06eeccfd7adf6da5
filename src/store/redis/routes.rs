//! Which server holds each slot, and the idle connections to it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use redis::{Value, cmd};

use super::link::{Connector, Link};
use super::settings::{Address, Topology};
use crate::clock::{Micros, SECOND};
use crate::store::remote::Failure;

const ALL_SLOTS: RangeInclusive<u16> = 0..=16383;
const MAX_IDLE_LINKS: usize = 64;
const MAX_HANDSHAKES: usize = 16;
/// How often callers look for a sentinel's message, and ask anew if none has let us subscribe.
const LOOK_EVERY: Micros = SECOND / 100;
const ASK_EVERY: Micros = SECOND / 2;
/// The sentinel that leads a failover sends the first as it starts to name the new master. Each
/// sentinel sends the second when it has heard of that, and the leader only at the end.
const FAILOVER_CHANNELS: [&str; 2] = ["+promoted-slave", "+switch-master"];

pub type Node = Arc<Address>;
/// Where ranges overlap, the later holds.
pub type Owners = Vec<(RangeInclusive<u16>, Node)>;

pub struct Found {
    source: Address,
    owners: Owners,
    /// A connection on which a sentinel tells of failovers.
    watch: Option<Link>,
}

#[derive(Default)]
pub struct Routes {
    /// The server that told of them.
    pub source: Option<Address>,
    nodes: Vec<Node>,
    /// For each slot, one more than its place in `nodes`. Empty if there is only one node.
    slots: Vec<u16>,
    idle: Vec<(Node, Link)>,
    /// The uptime of each node's last answer.
    answered: Vec<(Node, Micros)>,
    handshakes: usize,
    watch: Option<Link>,
    /// The uptime at which to look at it next.
    watch_due: Micros,
}

/// Links are handed back, not dropped, since closing one may wait or run Python code.
impl Routes {
    pub fn node_for(&self, slot: u16) -> Option<Node> {
        let place =
            self.slots.get(usize::from(slot)).map_or(Some(0), |place| place.checked_sub(1))?;
        self.nodes.get(usize::from(place)).cloned()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Address> {
        self.nodes.iter().map(Arc::as_ref)
    }

    pub fn assign(&mut self, slots: RangeInclusive<u16>, node: &Node) {
        if self.nodes.is_empty() && slots == ALL_SLOTS {
            return self.nodes.push(node.clone());
        }
        self.slots.resize(ALL_SLOTS.len(), u16::from(!self.nodes.is_empty()));
        let place = self.nodes.iter().position(|known| known == node).unwrap_or_else(|| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        });
        let slots = usize::from(*slots.start())..=usize::from(*slots.end());
        self.slots.get_mut(slots).unwrap_or_default().fill(place as u16 + 1);
    }

    /// Starts anew, but for the connections to nodes that still have slots and are not in doubt.
    pub fn replace(&mut self, found: Found, in_doubt: Option<&Node>, now: Micros) -> Routes {
        let mut old = std::mem::take(self);
        (self.source, self.handshakes) = (Some(found.source), old.handshakes);
        self.watch(found.watch, now);
        found.owners.into_iter().for_each(|(slots, node)| self.assign(slots, &node));
        let is_sound = |node: &Node| self.nodes.contains(node) && Some(node) != in_doubt;
        self.idle = old.idle.extract_if(.., |(node, _)| is_sound(node)).collect();
        old
    }

    pub fn watch(&mut self, link: Option<Link>, now: Micros) -> Option<Link> {
        self.watch_due = now + if link.is_some() { LOOK_EVERY } else { ASK_EVERY };
        std::mem::replace(&mut self.watch, link)
    }

    /// Once a master is known, this gives one caller at a time the watch, or the lack of one.
    pub fn take_watch_if_due(&mut self, now: Micros) -> Option<Option<Link>> {
        (now >= self.watch_due && !self.nodes.is_empty()).then(|| self.watch(None, now))
    }

    pub fn try_begin_handshake(&mut self) -> bool {
        let may_begin = self.handshakes < MAX_HANDSHAKES;
        self.handshakes += usize::from(may_begin);
        may_begin
    }

    pub fn end_handshake(&mut self) {
        self.handshakes = self.handshakes.saturating_sub(1);
    }

    pub fn note_answer(&mut self, node: &Node, now: Micros) {
        match self.answered.iter_mut().find(|(known, _)| known == node) {
            Some((_, last)) => *last = now,
            None => self.answered.push((node.clone(), now)),
        }
    }

    pub fn has_answered(&self, node: &Node, since: Micros) -> bool {
        self.answered.iter().any(|(known, last)| known == node && *last >= since)
    }

    pub fn take(&mut self, node: &Node) -> Option<Link> {
        let place = self.idle.iter().rposition(|(to, _)| to == node)?;
        Some(self.idle.remove(place).1)
    }

    pub fn keep(&mut self, node: Node, link: Link) -> Option<Link> {
        self.idle.push((node, link));
        (self.idle.len() > MAX_IDLE_LINKS * self.nodes.len().max(1)).then(|| self.idle.remove(0).1)
    }
}

/// A node as a server names it. With no host, it is on the same one as that server.
pub fn node(host: &str, port: u16, told_by: &Address) -> Node {
    Arc::new(match (host, told_by) {
        ("", Address::Tcp(same_host, _)) => Address::Tcp(same_host.clone(), port),
        _ => Address::Tcp(host.into(), port),
    })
}

pub fn discover(
    connector: &dyn Connector,
    topology: &Topology,
    source: &Address,
) -> Result<Found, Failure> {
    let only =
        |node, watch| Ok(Found { source: source.clone(), owners: vec![(ALL_SLOTS, node)], watch });
    match topology {
        Topology::Single => only(Arc::new(source.clone()), None),
        Topology::Sentinel(name) => {
            let mut link = connector.connect(source, true)?;
            // The two go together, so that no failover can come between them.
            let question = cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).clone();
            link.send_blocking(&[question, cmd("SUBSCRIBE").arg(&FAILOVER_CHANNELS).clone()])?;
            let (host, port): (String, u16) =
                redis::from_redis_value(link.reply()?).map_err(|_| {
                    Failure::Misconfigured(format!("it knows no master named {name:?}"))
                })?;
            let is_subscribed = FAILOVER_CHANNELS.iter().all(|_| link.reply().is_ok());
            only(node(&host, port, source), is_subscribed.then_some(link))
        }
        Topology::Cluster => {
            let reply = connector.connect(source, false)?.call(cmd("CLUSTER").arg("SLOTS"))?;
            let owner = |range: &Value| {
                let [first, last, master, ..] = range.as_sequence()? else { return None };
                let [host, port, ..] = master.as_sequence()? else { return None };
                let number = |value| redis::from_redis_value_ref::<u16>(value).ok();
                let host: String = redis::from_redis_value_ref(host).unwrap_or_default();
                Some((number(first)?..=number(last)?, node(&host, number(port)?, source)))
            };
            let owners: Option<Owners> =
                reply.as_sequence().and_then(|ranges| ranges.iter().map(owner).collect());
            owners
                .filter(|owners| !owners.is_empty())
                .map(|owners| Found { source: source.clone(), owners, watch: None })
                .ok_or(Failure::Outage("it knows of no slots".into()))
        }
    }
}
