//! Telling a mistake, which somebody has to put right, from an outage.
//!
//! Only what is listed here is a mistake. Proxies and hosted services have errors of their own, and
//! those pass by themselves.

use std::io::{self, ErrorKind};

use rustls::AlertDescription as Alert;

use crate::store::remote::Failure;

pub const NOT_REDIS: &str = "what answers there is not Redis";
const WRONG_PASSWORD: &str = "authentication failed: wrong user name or password";

/// Redis gives all of these the code ERR, so each is known by the words that it starts with.
const MISTAKES_WITH_NO_CODE: [&str; 10] = [
    "DB index is out of range",
    "invalid DB index",
    "SELECT is not allowed in cluster mode",
    "This instance has cluster support disabled",
    "AUTH <password> called without any password configured",
    "Client sent AUTH, but no password is set",
    "wrong number of arguments for 'auth' command",
    "The user executing the script can't",
    "ACL failure in script",
    "This Redis command is not allowed from script",
];

/// What an error from the server means.
pub fn from_reply(code: &str, details: &str) -> Failure {
    // Older servers put words of their own, and a colon, before a script's error.
    let says = |start: &str| details.split(": ").any(|part| part.starts_with(start));
    let mistake = match code {
        "MOVED" => "it is part of a cluster; use redis+cluster://".into(),
        "NOAUTH" => "it needs a password (NOAUTH)".into(),
        "WRONGPASS" => WRONG_PASSWORD.into(),
        "ERR" if details == "invalid password" => WRONG_PASSWORD.into(),
        // The rest of this one quotes the command, which may have been AUTH.
        "ERR" if details.starts_with("unknown command") => {
            "it does not know a command that is needed".into()
        }
        "NOPERM" | "DENIED" => format!("{code} {details}"),
        "ERR" if MISTAKES_WITH_NO_CODE.into_iter().any(says) => format!("{code} {details}"),
        _ => return Failure::Outage(format!("{code} {details}")),
    };
    Failure::Misconfigured(mistake)
}

impl From<&redis::ServerError> for Failure {
    fn from(error: &redis::ServerError) -> Failure {
        from_reply(error.code(), error.details().unwrap_or_default())
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidMessage(_)) => Failure::Misconfigured(NOT_REDIS.into()),
            Some(tls) if is_a_mistake(tls) => Failure::Misconfigured(format!("TLS failed: {tls}")),
            _ if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                Failure::timed_out()
            }
            _ => Failure::Outage(error.to_string()),
        }
    }
}

/// Whether one end will not take the other's certificate, or its ciphers.
fn is_a_mistake(error: &rustls::Error) -> bool {
    match error {
        rustls::Error::AlertReceived(alert) => matches!(
            alert,
            Alert::BadCertificate
                | Alert::CertificateExpired
                | Alert::CertificateRequired
                | Alert::CertificateRevoked
                | Alert::CertificateUnknown
                | Alert::UnsupportedCertificate
                | Alert::UnknownCA
                | Alert::HandshakeFailure
                | Alert::ProtocolVersion
        ),
        other => matches!(
            other,
            rustls::Error::InvalidCertificate(_) | rustls::Error::PeerIncompatible(_)
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scripts_error_is_read_through_an_older_servers_words() {
        let wrapped = |inner| {
            let details = format!("Error running script (call to f_1): @user_script:9: {inner}");
            matches!(from_reply("ERR", &details), Failure::Misconfigured(_))
        };
        assert!(wrapped("@user_script: 9: The user executing the script can't run this command"));
        assert!(!wrapped("@user_script: 9: -OOM command not allowed"));
    }
}
