"""From the URI and options of one of the original's Redis storages to our store."""

from __future__ import annotations

from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from sluicegate.stores import RedisClient

# These choose a driver, or how it pools or where it reads, and change no count.
_ABOUT_THE_DRIVER = {"implementation", "max_connections", "use_replicas", "decode_responses"}
_IN_OUR_URLS = {
    "prefix",
    "timeout",
    "db",
    "username",
    "password",
    "sentinel_username",
    "sentinel_password",
}
_IN_OUR_URLS |= {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}


def redis_store(uri: str, given: dict[str, Any]) -> object:
    """Returns a URL if ours can express every option, and otherwise a redis-py client."""
    credentials, at, rest = uri.rpartition("@")
    rest, _, query = rest.partition("?")
    base, in_query = credentials + at + rest, dict(parse_qsl(query))
    options: dict[str, Any] = {
        name: value for name, value in (in_query | given).items() if value is not None
    }
    options = {name: options[name] for name in options.keys() - _ABOUT_THE_DRIVER}

    if "key_prefix" in options:
        options["prefix"] = options.pop("key_prefix")
    if timeouts := [
        float(options.pop(name))
        for name in list(options)
        if name.endswith("timeout") and "retry" not in name
    ]:
        options["timeout"] = max(timeouts)
    for name, value in options.pop("sentinel_kwargs", {}).items():
        if "timeout" not in name:
            options[f"sentinel_{name}"] = value
    scheme, _, place = base.partition("://")
    product, plus, variant = scheme.partition("+")
    if "service_name" in options:
        place = f"{place.rstrip('/')}/{quote(options.pop('service_name'), safe='')}"
    if options.pop("ssl", False) and product in ("redis", "valkey"):
        product += "s"

    if options.keys() <= _IN_OUR_URLS or variant in ("cluster", "sentinel"):
        query = urlencode(sorted(options.items()), quote_via=quote)
        return f"{product}{plus}{variant}://{place}?{query}"

    import redis

    ours: dict[str, Any] = {
        name: options.pop(name) for name in ("prefix", "timeout") if name in options
    }
    if pool := options.pop("connection_pool", None):
        return RedisClient(redis.Redis(connection_pool=pool, **options), **ours)
    scheme = "unix" if variant == "unix" else product.replace("valkey", "redis")
    # Options that came from the query go back into it, so that redis-py converts their types.
    query = urlencode(
        {name: options.pop(name) for name in in_query.keys() & options.keys() - given.keys()}
    )
    return RedisClient(redis.Redis.from_url(f"{scheme}://{place}?{query}", **options), **ours)
