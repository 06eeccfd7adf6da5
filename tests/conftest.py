import glob
import os
import signal
import sysconfig
import uuid
from pathlib import Path

import pytest

from sluicegate import ManualClock
from sluicegate._native import forget_recent_stores, shared_path_prefixes

pytest_plugins = [
    "pytester",
    "support.servers",
    "support.redis_servers",
    "support.database_servers",
]
DATABASES = ["postgresql", "mysql", "sqlite", "memcached", "mongodb"]

# A shell starts a background job with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    os.environ["PYTHON_GIL"] = "0"  # gevent would turn it on in the processes that tests start.


@pytest.fixture(autouse=True)
def no_store_from_the_environment(monkeypatch):
    monkeypatch.delenv("SLUICEGATE_STORE", raising=False)


@pytest.fixture(autouse=True)
def no_store_from_an_earlier_test():
    """Tests reuse ports, and a store that stayed open would go on probing its old one."""
    yield
    forget_recent_stores()


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def shared_url():
    name = f"test-{uuid.uuid4().hex}"
    yield f"shared://{name}"
    for prefix in shared_path_prefixes():
        for path in glob.glob(f"{prefix}{name}*"):
            os.unlink(path)


@pytest.fixture
def path(shared_url):
    """The file of the store at `shared_url`."""
    return Path(shared_path_prefixes()[0] + shared_url.removeprefix("shared://"))


@pytest.fixture(params=["memory", "shared", "redis", "valkey", "cluster", *DATABASES])
def store(request):
    """The URL of an empty store of each kind."""
    if request.param == "memory":
        return "memory://"
    if request.param in DATABASES:
        return request.getfixturevalue("lasting_database")(request.param).empty_url()
    return request.getfixturevalue(f"{request.param}_url")
