//! Policy files: named limits in TOML.
//!
//! ```toml
//! [limits.api]
//! rate = "100/minute"
//! key = "header:X-API-Key"
//! algorithm = "token-bucket"
//! ```

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use crate::rate;
use crate::rule::Kind;

pub const MAX_BYTES: usize = 1 << 20;
const EXAMPLE: &str = "write [limits.api], and under it rate = \"100/minute\"";

/// Where a limit finds the key of a request.
pub enum KeyFrom {
    ClientAddress,
    Everyone,
    Header(String),
}

/// The spans are of the file's bytes, for `Fault::at`.
pub struct Limit {
    pub name: String,
    pub rate: Spanned<String>,
    pub key: Option<Spanned<KeyFrom>>,
    pub algorithm: Option<String>,
}

pub struct Fault {
    offset: usize,
    why: String,
}

impl Fault {
    pub fn at(span: Range<usize>, why: impl Into<String>) -> Fault {
        Fault { offset: span.start, why: why.into() }
    }

    pub fn message(&self, file: &[u8]) -> String {
        let breaks = file.iter().take(self.offset).filter(|byte| **byte == b'\n');
        format!("line {}: {}", breaks.count() + 1, self.why)
    }
}

pub fn parse(file: &[u8]) -> Result<Vec<Limit>, Fault> {
    let fault = |offset: usize, why: &str| Fault::at(offset..offset, why);
    if file.len() > MAX_BYTES {
        return Err(fault(MAX_BYTES, "the file is over the maximum of 1 MB"));
    }
    let text = str::from_utf8(file)
        .map_err(|error| fault(error.valid_up_to(), "this is not UTF-8 text; save it as UTF-8"))?;
    // Many programs empty a file before they write it.
    if text.trim_start_matches('\u{feff}').trim().is_empty() {
        return Err(fault(0, &format!("the file is empty; {EXAMPLE}, or [limits] alone for none")));
    }
    let mut limits = Vec::new();
    for (name, value) in DeTable::parse(text).map_err(|error| bad_toml(text, &error))?.get_ref() {
        if name.get_ref() != "limits" {
            let why = format!("unknown setting {:?}; {EXAMPLE}", name.get_ref());
            return Err(Fault::at(name.span(), why));
        }
        for (name, value) in table(name, value)? {
            limits.push(limit(name, table(name, value)?)?);
        }
    }
    Ok(limits)
}

fn bad_toml(text: &str, error: &toml::de::Error) -> Fault {
    let span = error.span().unwrap_or_default();
    let start = text.get(..span.start).and_then(|before| before.rfind('\n')).map_or(0, |at| at + 1);
    let line = text[start..].lines().next().unwrap_or_default().trim();
    // Quoted, so that what cannot be seen is spelled out.
    let shown: String = line.chars().take(80).collect();
    let hint =
        if line.contains(['“', '”', '‘', '’']) { "; use straight quotes" } else { "" };
    Fault::at(span, format!("invalid TOML in {shown:?}: {}{hint}", error.message()))
}

fn limit(name: &Spanned<DeString>, settings: &DeTable) -> Result<Limit, Fault> {
    let (span, name) = (name.span(), name.get_ref().to_string());
    // A command takes such a name for an option, and `serve` has its own paths under "/-/".
    if name.is_empty() || name.trim() != name || name.starts_with('-') {
        let why = "must not be empty, start with \"-\" or have spaces around it";
        return Err(Fault::at(span, format!("the name {name:?} {why}")));
    }
    let (mut rate, mut key, mut algorithm) = (None, None, None);
    for (setting, value) in settings {
        let (slot, example) = match setting.get_ref().as_ref() {
            "rate" => (&mut rate, "100/minute"),
            "key" => (&mut key, "header:X-API-Key"),
            "algorithm" => (&mut algorithm, "token-bucket"),
            unknown => {
                let fix = match value.get_ref().is_table() {
                    true => format!("quote a name that has a dot: [limits.\"{name}.{unknown}\"]"),
                    false => "use rate, key or algorithm".into(),
                };
                let why = format!("unknown setting {unknown:?} in the limit {name:?}; {fix}");
                return Err(Fault::at(setting.span(), why));
            }
        };
        let text = value.get_ref().as_str().ok_or_else(|| {
            let found = value.get_ref().type_str();
            let why = format!("{setting} must be a string such as {example:?}, not {found}");
            Fault::at(value.span(), why)
        })?;
        *slot = Some(Spanned::new(value.span(), text.to_owned()));
    }
    let rate = rate.ok_or_else(|| {
        Fault::at(span, format!("the limit {name:?} has no rate; add rate = \"100/minute\""))
    })?;
    let kind = algorithm.as_ref().map(|name| read(name, Kind::named)).transpose()?;
    read(&rate, |rate| rate::parse(rate, kind.map_or(Kind::SlidingLog, Spanned::into_inner)))?;
    let key = key.map(|key| read(&key, key_from)).transpose()?;
    Ok(Limit { name, rate, key, algorithm: algorithm.map(Spanned::into_inner) })
}

fn table<'a, 'i>(
    name: &Spanned<DeString>,
    value: &'a Spanned<DeValue<'i>>,
) -> Result<&'a DeTable<'i>, Fault> {
    value.get_ref().as_table().ok_or_else(|| {
        let (shown, found) = (name.get_ref(), value.get_ref().type_str());
        Fault::at(name.span(), format!("{shown:?} must be a table, not {found}; {EXAMPLE}"))
    })
}

fn read<T>(
    text: &Spanned<String>,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Spanned<T>, Fault> {
    let value = parse(text.get_ref()).map_err(|why| Fault::at(text.span(), why))?;
    Ok(Spanned::new(text.span(), value))
}

fn key_from(text: &str) -> Result<KeyFrom, String> {
    let (kind, name) = text.split_once(':').map_or((text, None), |(kind, name)| (kind, Some(name)));
    match (kind.trim().to_ascii_lowercase().replace(['-', ' '], "_").as_str(), name) {
        ("client_address" | "address" | "ip", None) => Ok(KeyFrom::ClientAddress),
        ("everyone", None) => Ok(KeyFrom::Everyone),
        ("header", Some(name)) => Ok(KeyFrom::Header(name.trim().to_owned())),
        _ => Err(format!(
            "unknown key {text:?}; use \"client_address\", \"everyone\" or one like \
             \"header:X-API-Key\""
        )),
    }
}
