//! What a Redis URL says. No error repeats any of it, since any part may be a password.

use std::fmt;
use std::time::Duration;

use super::tls::TlsOptions;
use crate::store::url::{self, Url};

pub const DEFAULT_PREFIX: &str = "sluicegate";
pub const DEFAULT_TIMEOUT: Duration = Duration::from_millis(400);

/// Options of redis-py, Celery and other clients that are about those clients alone.
const IGNORED: &str = "client_name decode_responses dial_timeout encoding encoding_errors family \
    fanout_patterns fanout_prefix global_keyprefix health_check_interval idle_timeout \
    legacy_responses lib_name lib_version max_connections max_retries min_idle_conns pool_size \
    pool_timeout protocol read_from_replicas read_timeout require_full_coverage retry_on_error \
    retry_on_timeout single_connection_client skip_full_coverage_check socket_connect_timeout \
    socket_keepalive socket_keepalive_options socket_read_size visibility_timeout write_timeout";

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(String, u16),
    Unix(String),
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Address::Tcp(host, port) => write!(out, "{host}:{port}"),
            Address::Unix(path) => write!(out, "{path}"),
        }
    }
}

#[derive(Clone, PartialEq)]
pub enum Topology {
    Single,
    /// The seeds are sentinels, which know the master of this name.
    Sentinel(String),
    Cluster,
}

/// What is needed to use the servers, however connections to them are made.
pub struct Servers {
    pub topology: Topology,
    pub seeds: Vec<Address>,
    pub prefix: String,
    pub db: u32,
}

#[derive(Clone, Default)]
pub struct Login {
    pub username: Option<String>,
    pub password: Option<String>,
    pub sentinel_username: Option<String>,
    pub sentinel_password: Option<String>,
    pub db: u32,
}

pub struct Settings {
    pub servers: Servers,
    pub login: Login,
    pub tls: Option<TlsOptions>,
    pub timeout: Duration,
}

/// `None` if the scheme, in lower case, is not one of Redis's.
pub fn parse(scheme: &str, text: &str) -> Option<Result<Settings, String>> {
    let (product, variant) = scheme.split_once('+').unwrap_or((scheme, ""));
    let (tls, variant) = match (product, variant) {
        ("unix", "") | ("redis", "socket") => (false, "unix"),
        ("redis" | "valkey", "" | "unix" | "sentinel" | "cluster") => (false, variant),
        ("rediss" | "valkeys", "" | "sentinel" | "cluster") => (true, variant),
        _ => return None,
    };
    let invalid = |why| format!("invalid {scheme}:// URL: {why}");
    Some(Url::parse(text).and_then(|url| read(url, variant, tls).map_err(invalid)))
}

fn read(url: Url, variant: &str, mut is_tls: bool) -> Result<Settings, String> {
    let mut login =
        Login { username: filled(url.user), password: filled(url.password), ..Login::default() };
    let mut segments = url.path.split('/').filter(|segment| !segment.is_empty());
    let topology = match variant {
        "sentinel" => Topology::Sentinel(
            filled(url::decoded(segments.next().unwrap_or(""))?)
                .ok_or("it needs the master's name, as in host:26379/mymaster")?,
        ),
        "cluster" => Topology::Cluster,
        _ => Topology::Single,
    };
    let seeds = if variant == "unix" {
        let path = filled(url::decoded(&url.path)?).map(|path| format!("/{path}"));
        let path = path.filter(|_| matches!(&*url.authority, "" | "localhost"));
        vec![Address::Unix(path.ok_or("it needs an absolute path, as in :///run/redis.sock")?)]
    } else {
        login.db = database(&segments.collect::<Vec<_>>().join("/"))?;
        let default_port = if variant == "sentinel" { 26379 } else { 6379 };
        let hosts = url::hosts(&url.authority, default_port)?;
        if hosts.iter().any(|(host, _)| host.is_empty()) {
            return Err("it needs a host, as in redis://localhost:6379".into());
        }
        hosts.into_iter().map(|(host, port)| Address::Tcp(host, port)).collect()
    };
    if topology == Topology::Single && seeds.len() > 1 {
        return Err("several hosts need redis+cluster:// or redis+sentinel://".into());
    }

    let (mut prefix, mut timeout, mut tls) =
        (DEFAULT_PREFIX.to_owned(), DEFAULT_TIMEOUT, TlsOptions::default());
    let needs_tls =
        url.options.iter().any(|(name, _)| name.to_ascii_lowercase().starts_with("ssl_"));
    for (name, value) in url.options {
        let value = filled(value);
        let text = value.as_deref().unwrap_or("");
        match &*name.to_ascii_lowercase() {
            "prefix" => prefix = checked_prefix(text)?,
            "timeout" | "socket_timeout" => timeout = checked_timeout(text.parse().unwrap_or(0.0))?,
            "db" | "virtual_host" => login.db = database(text)?,
            "username" => login.username = value,
            "password" => login.password = value,
            "sentinel_username" => login.sentinel_username = value,
            "sentinel_password" => login.sentinel_password = value,
            name @ ("ssl" | "tls") => match switch(name, text)? {
                false if is_tls => {
                    return Err(format!("it asks for TLS, and has {name} turned off"));
                }
                is_on => is_tls = is_on,
            },
            "ssl_ca_certs" => tls.ca_certs = value,
            "ssl_certfile" => tls.certfile = value,
            "ssl_keyfile" => tls.keyfile = value,
            name @ "ssl_check_hostname" => tls.skips_name_check = !switch(name, text)?,
            // redis-py and Celery take `none`, `CERT_NONE` and `ssl.CERT_NONE`.
            name @ "ssl_cert_reqs" => {
                tls.skips_all_checks = !switch(name, text.rsplit('_').next().unwrap_or(text))?
            }
            name if IGNORED.split(' ').any(|ignored| ignored == name) => {}
            _ => {
                return Err("it has an option that is not supported; use prefix, timeout, db, \
                    username, password, sentinel_username, sentinel_password, ssl, ssl_ca_certs, \
                    ssl_certfile, ssl_keyfile, ssl_cert_reqs or ssl_check_hostname. For others, \
                    pass a redis-py client"
                    .into());
            }
        }
    }
    if is_tls && variant == "unix" {
        return Err("a Unix socket has no TLS".into());
    } else if needs_tls && !is_tls && !tls.skips_all_checks {
        return Err("it has options for TLS, which need rediss:// or ssl=true".into());
    }
    Ok(Settings {
        servers: Servers { topology, seeds, prefix, db: login.db },
        login,
        tls: is_tls.then_some(tls),
        timeout,
    })
}

pub fn checked_prefix(prefix: &str) -> Result<String, String> {
    match prefix.trim_end_matches(':') {
        // Braces would put every key in one slot of a cluster.
        prefix if prefix.is_empty() || prefix.contains(['{', '}']) => {
            Err("the prefix must not be empty or have braces".into())
        }
        prefix => Ok(prefix.into()),
    }
}

pub fn checked_timeout(seconds: f64) -> Result<Duration, String> {
    match (0.001..=3600.0).contains(&seconds) {
        true => Ok(Duration::from_secs_f64(seconds)),
        false => Err("the timeout must be from 0.001 to 3600 seconds".into()),
    }
}

fn switch(name: &str, text: &str) -> Result<bool, String> {
    match &*text.to_ascii_lowercase() {
        "true" | "yes" | "1" | "require" | "required" | "optional" => Ok(true),
        "false" | "no" | "0" | "none" => Ok(false),
        _ if name == "ssl_cert_reqs" => Err(format!("{name} must be required or none")),
        _ => Err(format!("{name} must be true or false")),
    }
}

fn filled(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

fn database(text: &str) -> Result<u32, String> {
    if text.is_empty() {
        Ok(0)
    } else {
        text.parse().map_err(|_| "the database must be a number".into())
    }
}
