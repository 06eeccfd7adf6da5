import importlib
import os
import time

import pytest


class FakeTime:
    def __init__(self):
        self.now = 1_700_000_003.25

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now = round(self.now + seconds, 6)


@pytest.fixture
def fake_time(monkeypatch):
    fake = FakeTime()
    monkeypatch.setattr(time, "time", fake)
    return fake


@pytest.fixture
def both():
    """Imports a module of the original's, and ours of the same name."""
    return lambda name: [importlib.import_module(it) for it in (name, f"sluicegate.compat.{name}")]


@pytest.fixture(autouse=True)
def no_settings_from_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RATELIMIT_")]:
        monkeypatch.delenv(name)
