//! Taking a store's URL apart. No error repeats any of it, since any part may be a password.

use percent_encoding::percent_decode_str;

pub struct Url {
    /// In lower case.
    pub scheme: String,
    pub user: String,
    pub password: String,
    /// These two are as they were written. The path has no leading slash.
    pub authority: String,
    pub path: String,
    pub options: Vec<(String, String)>,
}

/// The scheme, and what follows it. Messages show the scheme, so what cannot be one is refused.
pub fn split_scheme(url: &str) -> Option<(String, &str)> {
    let (scheme, rest) = url.trim().split_once("://")?;
    let is_scheme = scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c));
    is_scheme.then(|| (scheme.to_ascii_lowercase(), rest))
}

impl Url {
    pub fn parse(url: &str) -> Result<Url, String> {
        let (scheme, rest) = split_scheme(url).ok_or("the store is not a URL")?;
        let (credentials, rest) = split_credentials(rest);
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let text = |part| decoded(part).map_err(|why| format!("invalid {scheme}:// URL: {why}"));
        let options = query.split('&').filter(|option| !option.is_empty()).map(|option| {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            Ok((text(name)?, text(value)?))
        });
        Ok(Url {
            user: text(user)?,
            password: text(password)?,
            authority: authority.into(),
            path: path.into(),
            options: options.collect::<Result<_, String>>()?,
            scheme,
        })
    }
}

/// A password may hold an unescaped `@`, `/` or `?`, and so may a path or an option.
fn split_credentials(rest: &str) -> (&str, &str) {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let starts_an_option = |at: &usize| {
        let (text, after) = (&rest[at + 1..], rest[at + 1..].trim_start_matches(is_word));
        after.len() < text.len() && after.starts_with('=')
    };
    let options = rest.match_indices('?').map(|(at, _)| at).find(starts_an_option);
    let before_options = &rest[..options.unwrap_or(rest.len())];
    let authority = rest.split(['/', '?']).next().unwrap_or_default();
    let end = match before_options.rfind('@') {
        // With no password, a slash or a question mark ends the user's name.
        _ if !authority.contains(':') => authority.rfind('@'),
        // What looked like an option is part of the password, if no host comes before it.
        None if hosts(authority, 1).is_err() => rest.rfind('@'),
        end => end,
    };
    end.map_or(("", rest), |end| (&rest[..end], &rest[end + 1..]))
}

/// Each `host`, `host:port` or `[IPv6]:port`. A host is empty if only a port is given, or nothing.
pub fn hosts(authority: &str, default_port: u16) -> Result<Vec<(String, u16)>, String> {
    let host = |text: &str| {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|port| *port > 0)?),
            None => (text, default_port),
        };
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.unwrap_or(host);
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._%:".contains(c);
        host.chars().all(is_allowed).then(|| Some((decoded(host).ok()?, port)))?
    };
    let hosts: Option<_> = authority.split(',').map(str::trim).map(host).collect();
    hosts.ok_or_else(|| "write host or host:port, with a port from 1 to 65535".into())
}

pub fn decoded(text: &str) -> Result<String, String> {
    Ok(percent_decode_str(text).decode_utf8().map_err(|_| "a %-escape is not UTF-8")?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_may_hold_any_character_and_so_may_what_follows_the_host() {
        for (rest, password, authority) in [
            ("ann:a@b/c?d@host:1/0", "a@b/c?d", "host:1"),
            (":a?b=c@host", "a?b=c", "host"),
            ("ann@corp:a@host?password=b@c", "a", "host"),
            ("host:1?password=b@c", "", "host:1"),
            ("host/a@b", "", "host"),
            ("/home/a@b/file", "", ""),
            (":a@/run/socket", "a", ""),
        ] {
            let url = Url::parse(&format!("any://{rest}")).unwrap();
            assert_eq!((&*url.password, &*url.authority), (password, authority), "{rest}");
        }
    }
}
