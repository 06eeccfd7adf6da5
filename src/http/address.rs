//! The client's address, seen through the proxies that the app trusts.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::key::{Digest, Form, Key};

/// Networks commonly hand one customer a whole /56.
const IPV6_CLIENT_BITS: u32 = 56;
/// Under this /96, a NAT64 gateway presents IPv4 clients.
const NAT64: Ipv6Addr = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0);

pub enum Trusted {
    /// This many proxies stand in front of the app, whatever their addresses.
    Hops(usize),
    Networks(Vec<IpNet>),
}

impl Trusted {
    /// Steps back through `X-Forwarded-For` for as long as whoever wrote the entry is trusted.
    pub fn client(&self, peer: &str, forwarded_for: &str) -> Option<IpAddr> {
        let mut client = parse(peer);
        let entries = forwarded_for.rsplit(',').map(str::trim).filter(|entry| !entry.is_empty());
        for (hop, entry) in entries.enumerate() {
            let trusted = match (self, client) {
                (Trusted::Hops(hops), _) => hop < *hops,
                (Trusted::Networks(networks), Some(ip)) => {
                    networks.iter().any(|net| net.contains(&ip))
                }
                // A Unix socket, which only this machine can reach.
                (Trusted::Networks(networks), None) => {
                    hop == 0 && peer.is_empty() && !networks.is_empty()
                }
            };
            if !trusted {
                break;
            }
            client = parse(entry);
        }
        client
    }
}

/// An address as servers and proxies write it: perhaps with brackets, a port or a zone.
pub fn parse(text: &str) -> Option<IpAddr> {
    let bare = || text.trim_start_matches('[').split([']', '%']).next()?.parse().ok();
    let with_port = || Some(text.parse::<SocketAddr>().ok()?.ip());
    text.parse().ok().or_else(with_port).or_else(bare).map(|ip: IpAddr| ip.to_canonical())
}

/// Whether a peer could be a proxy of the app's own.
pub fn is_private(ip: Option<IpAddr>) -> bool {
    match ip {
        Some(IpAddr::V4(ip)) => ip.is_private() || ip.is_loopback() || ip.is_link_local(),
        Some(IpAddr::V6(ip)) => {
            ip.is_unique_local() || ip.is_loopback() || ip.is_unicast_link_local()
        }
        None => true,
    }
}

/// The first of the addresses that count as one client with `ip`.
pub fn group(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(ip) if ip.to_bits() >> 32 == NAT64.to_bits() >> 32 => {
            Ipv4Addr::from_bits(ip.to_bits() as u32).into()
        }
        IpAddr::V6(ip) => {
            Ipv6Addr::from_bits(ip.to_bits() & !(u128::MAX >> IPV6_CLIENT_BITS)).into()
        }
        ip => ip,
    }
}

/// The digest of a client under `limit`. All clients with no address have the same one.
pub fn digest(limit: Digest, client: Option<IpAddr>) -> Digest {
    let of = |bytes: &[u8]| limit.of(&Key { form: Form::Address, bytes: bytes.into() });
    match client.map(group) {
        Some(IpAddr::V4(ip)) => of(&ip.octets()),
        Some(IpAddr::V6(ip)) => of(&ip.octets()),
        None => of(&[]),
    }
}
