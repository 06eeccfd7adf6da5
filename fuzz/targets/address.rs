//! Nothing that a client writes in `X-Forwarded-For` changes who it is taken for.
#![no_main]

use std::net::{IpAddr, SocketAddr};

use libfuzzer_sys::fuzz_target;
use sluicegate::http::address::{self, Trusted};
use sluicegate_fuzz::in_linear_time;

const PROXY: &str = "10.0.0.1";

fuzz_target!(|input: (IpAddr, u16, u8, &str, &str)| {
    let (client, port, proxies, peer, forged) = input;
    let (expected, proxies) = (client.to_canonical(), usize::from(proxies % 4));
    let networks = Trusted::Networks(vec![format!("{PROXY}/32").parse().unwrap()]);
    let hops = Trusted::Hops(proxies + 1);
    let is_proxy = |ip| ip == address::parse(PROXY);

    for written in [client.to_string(), SocketAddr::new(client, port).to_string()] {
        let header = format!("{forged}, {written}{}", format!(",{PROXY}").repeat(proxies));
        assert_eq!(hops.client(PROXY, &header), Some(expected));
        if !is_proxy(Some(expected)) {
            assert_eq!(networks.client(PROXY, &header), Some(expected));
        }
    }

    let found = in_linear_time(forged.len(), || networks.client(peer, forged));
    if !peer.is_empty() && !is_proxy(address::parse(peer)) {
        assert_eq!(found, address::parse(peer));
    }
    for ip in found.into_iter().chain([expected]) {
        assert_eq!(address::parse(&ip.to_string()), Some(ip));
        assert_eq!(address::group(address::group(ip)), address::group(ip));
    }
});
