//! Store URLs.

use super::redis::settings::{self, Settings};
use super::url::split_scheme;

const MAX_NAME: usize = 100;
/// The names that SQLAlchemy, Django and others give to each of our databases, after its own.
const DATABASES: [&[&str]; 5] = [
    &["postgresql", "postgres", "pgsql", "psql", "postgis", "timescale", "timescalegis"],
    &["mysql", "mariadb", "mysql2", "mysqlgis", "mysql-connector"],
    &["sqlite"],
    &["memcached", "memcache", "pymemcache", "pylibmc"],
    &["mongodb"],
];
/// Celery writes one of these before a database's URL.
const PREFIXES: [&str; 4] = ["db+", "sqla+", "sqlalchemy+", "cache+"];

pub enum Location<'a> {
    Memory,
    Shared(&'a str),
    Redis(Box<Settings>),
    /// `sluicegate.stores` has the driver.
    Database,
}

impl Location<'_> {
    pub fn parse(url: &str) -> Result<Location<'_>, String> {
        const CHOICES: &str = "use \"memory://\", \"shared://name\", \"redis://host\", or a URL \
            of postgresql, mysql, sqlite, memcached or mongodb";
        let Some((scheme, rest)) = split_scheme(url) else {
            return Err(format!("the store is not a URL; {CHOICES}"));
        };
        match &*scheme {
            "memory" if rest.is_empty() => Ok(Location::Memory),
            "memory" => {
                Err("\"memory://\" takes nothing after it; to name a limiter, pass name=".into())
            }
            "shared" => {
                let name = rest.strip_suffix('/').unwrap_or(rest);
                let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
                match (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain) {
                    true => Ok(Location::Shared(name)),
                    false => Err(format!(
                        "a shared store needs a name of 1 to {MAX_NAME} letters, digits, dots, \
                         hyphens or underscores, as in \"shared://my-app\""
                    )),
                }
            }
            scheme if database_of(scheme).is_some() => Ok(Location::Database),
            scheme => match settings::parse(scheme, url) {
                Some(url) => Ok(Location::Redis(url?.into())),
                // Only the scheme is shown, since the rest may hold a password.
                None => Err(format!("unknown store scheme {scheme:?}; {CHOICES}")),
            },
        }
    }
}

/// The database that a scheme stands for. It may have a prefix before it and a driver after.
pub fn database_of(scheme: &str) -> Option<&'static str> {
    let rest = PREFIXES.iter().find_map(|prefix| scheme.strip_prefix(prefix)).unwrap_or(scheme);
    let name = rest.split('+').next()?;
    DATABASES.iter().find(|names| names.contains(&name)).map(|names| names[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_scheme_does_not_show_the_password() {
        let why = Location::parse("redis:/:hunter2@host?prefix=a://b").err().unwrap();
        assert!(why.contains("not a URL") && !why.contains("hunter2"), "{why}");
    }
}
