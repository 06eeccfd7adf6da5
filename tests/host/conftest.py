import os

import pytest
from support.programs import Folder
from support.servers import program


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture
def sandbox(tmp_path):
    """Gives the words that run a command on another kind of system."""

    def words(kind):
        if kind == "gVisor":
            options = [f"--root={tmp_path}/runsc", "--network=none", "--ignore-cgroups"]
            return [program("runsc"), *options, "do"]
        hidden = {"no /proc": "/proc", "another /dev/shm": "/dev/shm"}[kind]
        script = f'mount -t tmpfs none {hidden} && exec "$@"'
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        return [program("unshare"), *as_root, "--mount", "sh", "-c", script, "sh"]

    return words
