//! Which server holds each slot, and the idle connections to it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use redis::{Value, cmd};

use super::link::{Connector, Link};
use super::settings::{Address, Topology};
use crate::store::remote::Failure;

const ALL_SLOTS: RangeInclusive<u16> = 0..=16383;
const MAX_IDLE_LINKS: usize = 64;

pub type Node = Arc<Address>;
/// Where ranges overlap, the later holds.
pub type Owners = Vec<(RangeInclusive<u16>, Node)>;

#[derive(Default)]
pub struct Routes {
    nodes: Vec<Node>,
    /// For each slot, one more than its place in `nodes`. Empty if there is only one node.
    slots: Vec<u16>,
    idle: Vec<(Node, Link)>,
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
    pub fn replace(&mut self, owners: Owners, in_doubt: Option<&Node>) -> Routes {
        let mut old = std::mem::take(self);
        owners.into_iter().for_each(|(slots, node)| self.assign(slots, &node));
        let is_sound = |node: &Node| self.nodes.contains(node) && Some(node) != in_doubt;
        self.idle = old.idle.extract_if(.., |(node, _)| is_sound(node)).collect();
        old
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
) -> Result<Owners, Failure> {
    match topology {
        Topology::Single => Ok(vec![(ALL_SLOTS, Arc::new(source.clone()))]),
        Topology::Sentinel(name) => {
            let reply = connector
                .connect(source, true)?
                .call(cmd("SENTINEL").arg("get-master-addr-by-name").arg(name))?;
            let (host, port): (String, u16) = redis::from_redis_value(reply).map_err(|_| {
                Failure::Misconfigured(format!("it knows no master named {name:?}"))
            })?;
            Ok(vec![(ALL_SLOTS, node(&host, port, source))])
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
                .ok_or(Failure::Outage("it knows of no slots".into()))
        }
    }
}
