"""Every kind of limit is found in its store where release 0.1 kept it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=["redis", "database"])
def sample_and_store(request, lasting, lasting_database):
    sample = json.loads((FORMATS / f"identities-{request.param}-1.json").read_text())
    if request.param == "redis":
        return sample, lasting("redis").url
    return sample, f"mongodb://127.0.0.1:{lasting_database('mongodb').port}"


def test_no_limit_has_moved(sample_and_store):
    sample, url = sample_and_store
    command = [sys.executable, FORMATS / "identities.py", url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(sample.values()) and json.loads(done.stdout) == sample
