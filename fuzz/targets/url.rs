//! A store's URL gives its password back whole, and no message shows it. Nothing is connected to.
#![no_main]

use libfuzzer_sys::fuzz_target;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sluicegate::store::Location;
use sluicegate::store::redis::settings::Address;
use sluicegate_fuzz::in_linear_time;

const SECRET: &str = "hunter2";

fuzz_target!(|text: &str| {
    if let Ok(Location::Shared(name)) = in_linear_time(text.len(), || Location::parse(text)) {
        assert!(!name.contains(['/', '\\', '\0']), "it is part of a file's name");
    }

    if !text.to_ascii_lowercase().contains(SECRET) {
        let shown = match Location::parse(&text.replace('@', &format!(":{SECRET}@"))) {
            // In a socket's path, an `@` is no end of a password.
            Ok(Location::Redis(url)) if !matches!(url.servers.seeds[0], Address::Unix(_)) => {
                url.servers.seeds.iter().map(ToString::to_string).collect()
            }
            Ok(_) => String::new(),
            Err(why) => why,
        };
        assert!(!shown.contains(SECRET), "{shown}");
    }

    let url = format!("redis://:{}@host", utf8_percent_encode(text, NON_ALPHANUMERIC));
    let Ok(Location::Redis(url)) = Location::parse(&url) else { panic!("{url} was refused") };
    assert_eq!(url.login.password.unwrap_or_default(), text);
});
