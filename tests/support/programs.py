"""Python programs that run as they would outside a test, and the files that they leave."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap

from sluicegate._host import groups


def outside_tests(**variables):
    """An environment with no sign of the test run."""
    signs = ("PYTEST_", "SLUICEGATE_")
    return {name: it for name, it in os.environ.items() if not name.startswith(signs)} | variables


class Folder:
    def __init__(self, path):
        self.path = path

    def write(self, **modules):
        for name, code in modules.items():
            (self.path / f"{name}.py").write_text(textwrap.dedent(code))

    @contextlib.contextmanager
    def start(self, *arguments, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"cwd": self.path, "env": outside_tests(), "text": True, **pipes, **options}
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, start_new_session=True, **options) as process:
            try:
                yield process
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise

    def python(self, *arguments, **options):
        """The words that it prints. It must succeed, and log nothing."""
        with self.start(*arguments, **options) as process:
            output, errors = process.communicate()
        assert process.returncode == 0 and "sluicegate" not in errors, output + errors
        return output.split()

    def run(self, main, *arguments, **modules):
        self.write(main=main, **modules)
        return self.python("main.py", *arguments)


def groups_kept_by(pid):
    kept = (name for _, name in groups.files() if re.search(rf"\+(maybe\.)?{pid}\.", name))
    return {name.partition("+")[0] for name in kept}


def files_of(names):
    return [path for path, name in groups.files() if name.startswith(tuple(names))]


HOLD_SLOTS = """
import sluicegate, sys
held = [sluicegate.Limiter("3 concurrent", store=url, name="x").reserve() for url in sys.argv[1:]]
print(flush=True)
sys.stdin.read()
"""
