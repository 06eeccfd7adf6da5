"""From the URI and options of the original's Memcached or MongoDB storage to our store."""

from __future__ import annotations

from typing import Any

from sluicegate.stores._url import Url

# These choose a driver or how it pools, or name a collection that we have no use for.
_OF_NO_EFFECT = {
    "implementation",
    "library",
    "cluster_library",
    "max_pool_size",
    "pool_idle_timeout",
    "pool_size",
    "pool_minsize",
    "use_pooling",
    "no_delay",
    "window_collection_name",
}
_IN_OUR_URLS = {
    "key_prefix": "prefix",
    "database_name": "database",
    "counter_collection_name": "collection",
}
_TIMEOUTS = {"timeout": 1, "connect_timeout": 1, "sockettimeoutms": 1000, "connecttimeoutms": 1000}
_FOR_PYMEMCACHE = {"tls_context", "socket_keepalive", "socket_module"}


def database_store(uri: str, given: dict[str, Any]) -> Url:
    url = Url(uri)
    options = {name: value for name, value in given.items() if value is not None}
    if url.product == "mongodb":
        url.options.setdefault("database", "limits")  # Where the original's user may write.
    timeouts = []
    for name, value in options.items():
        if name in _IN_OUR_URLS:
            text = value.decode() if isinstance(value, bytes) else value
            url.options[_IN_OUR_URLS[name]] = text or "sluicegate"
        elif name.lower() in _TIMEOUTS:
            timeouts.append(float(value) / _TIMEOUTS[name.lower()])
        elif name in _OF_NO_EFFECT:
            pass
        elif url.product == "mongodb" or name in _FOR_PYMEMCACHE:
            url.settings[name] = value
        else:
            raise ValueError(f"memcached:// storage has no option {name!r}")
    if timeouts:
        url.options["timeout"] = str(max(timeouts))
    return url
