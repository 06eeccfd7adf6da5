"""Builds sluicegate, installs it in .venv and runs something with it. Needs Python and Rust.

python dev.py demo            start an example API, and watch it refuse a burst
python dev.py test [ARGS]     run every test, or pytest alone with ARGS
python dev.py lint            run the formatters, linters and type checks
python dev.py system          build for the system's Python too, on which uWSGI and mod_wsgi run
python dev.py bench [PARTS]   time it beside its peers
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
SYSTEM = VENV / "system"
PARALLEL = "--numprocesses=auto", "--maxprocesses=4"
OLD_FASTAPI = "fastapi==0.128.0"  # From before routers stopped being flattened.
DAPHNE = VENV / "daphne"  # Kept apart, since it brings pyOpenSSL, which changes how PyMongo works.


def run(*command: object, **environment: str) -> None:
    print("+", *command, flush=True)
    env = {**os.environ, "PYO3_PYTHON": str(PYTHON), **environment}
    if status := subprocess.call([str(word) for word in command], cwd=ROOT, env=env):
        sys.exit(status)


def module(*command: object, **environment: str) -> None:
    run(PYTHON, "-m", *command, **environment)


def prepare(*groups: str) -> None:
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    module("pip", "install", "-q", "pip>=25.1")
    module("pip", "install", "-q", *(f"--group={group}" for group in ("build", *groups)))


def install(*groups: str) -> None:
    """Installs a wheel built from this checkout, as a user would get it."""
    prepare(*groups)
    with tempfile.TemporaryDirectory() as folder:
        module("maturin", "build", "--release", "--locked", "-i", PYTHON, "--out", folder)
        module("pip", "install", "-q", "--force-reinstall", *Path(folder).glob("*.whl"))


def demo() -> None:
    install("example")
    run(PYTHON, "examples/burst.py")


def test(*arguments: str) -> None:
    install("test")
    if not DAPHNE.exists():
        module("pip", "install", "-q", "--no-warn-conflicts", "--target", DAPHNE, "daphne")
    if arguments:
        return module("pytest", *arguments)
    run("cargo", "test", "--locked", "--quiet")
    old = VENV / OLD_FASTAPI
    if not old.exists():
        module("pip", "install", "-q", "--no-warn-conflicts", "--target", old, OLD_FASTAPI)
    on_fastapi = ["tests/gate", "tests/compat/test_compat_slowapi.py"]
    module(
        "pytest", "-q", *PARALLEL, *on_fastapi, "-Wignore::DeprecationWarning", PYTHONPATH=str(old)
    )
    return module("pytest", "-q", *PARALLEL)


def lint() -> None:
    install("test", "lint")
    run("cargo", "fmt", "--check")
    run("cargo", "clippy", "--locked", "--all-targets", "--features=python", "--", "-Dwarnings")
    shutil.copy(ROOT / "Cargo.lock", ROOT / "fuzz")
    run("cargo", "fmt", "--check", "--manifest-path=fuzz/Cargo.toml")
    run(
        "cargo",
        "clippy",
        "--manifest-path=fuzz/Cargo.toml",
        "--target-dir=target",
        "--",
        "-Dwarnings",
    )
    module("ruff", "format", "--check")
    module("ruff", "check")
    module("mypy", "--strict")
    run(PYTHON.with_name("lint-imports"), "--no-cache")


def system() -> None:
    """The build is not optimised, since it only has to serve a few tests."""
    python, target = "/usr/bin/python3", f"--target-dir={ROOT / 'target/system'}"
    shutil.rmtree(SYSTEM, ignore_errors=True)
    prepare()
    with tempfile.TemporaryDirectory() as folder:
        build = "maturin", "build", "--locked", "-i", python, target, "--out", folder
        module(*build, PYO3_PYTHON=python, CARGO_PROFILE_DEV_DEBUG="0")
        packages = "fastapi", "flask", "gunicorn", *Path(folder).glob("*.whl")
        module("pip", "--python", python, "install", "-q", "--target", SYSTEM, *packages)


def bench(*parts: str) -> None:
    install("bench")
    run(PYTHON, "benches/run.py", *parts)


if __name__ == "__main__":
    commands = {command.__name__: command for command in (demo, test, lint, system, bench)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
