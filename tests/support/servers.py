"""Real programs, started on loopback and ended with the test."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest


def program(name):
    """The path of a program. Where it is missing the test is skipped, but in CI it fails."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def system_packages():
    """What `dev.py system` installs. Debian's servers embed its Python, and not the tests'."""
    if not (folder := Path(sys.prefix, "system")).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`dev.py system` has not been run")
    return str(folder)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.01)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """`{port}` and `{system}` in the command are filled in."""

    def __init__(self, command, log, port=None, **options):
        name, *arguments = command.split()
        self.port = port or free_port()
        self.log = log
        arguments = [argument.replace("{port}", str(self.port)) for argument in arguments]
        arguments = [system_packages() if word == "{system}" else word for word in arguments]
        with log.open("a") as output:
            self.process = subprocess.Popen(
                [program(name), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )

    def wait_until_listening(self):
        wait_for(lambda: is_listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        """Kills it with all its workers."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            wait_for(lambda: not is_listening(self.port))


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start(command, listens=True, **options):
        servers.append(Server(command, tmp_path / f"server-{len(servers)}.log", **options))
        if listens:
            servers[-1].wait_until_listening()
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
