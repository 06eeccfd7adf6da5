"""The package as a whole: its stubs, its imports, its examples and its manual."""

import re
import subprocess
import sys
import sysconfig
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_stubs_match_the_module(tmp_path):
    modules = ["_native", "_policy_parser", "_client._native", "cli._native"]
    names = [f"sluicegate.{module}" for module in modules]
    assert "Success" in python("-m", "mypy.stubtest", *names, cwd=tmp_path)


def test_the_import_loads_nothing_else(tmp_path):
    code = "import sys; before = {*sys.modules}; import sluicegate; print(*{*sys.modules} - before)"
    assert {name.split(".")[0] for name in python("-c", code, cwd=tmp_path).split()} == {
        "sluicegate"
    }


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this build has a GIL")
def test_the_gil_stays_off(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHON_GIL")
    code = "import sys, sluicegate.asgi, sluicegate.cli, sluicegate.compat.limits"
    assert python("-c", f"{code}; print(sys._is_gil_enabled())", cwd=tmp_path) == "False\n"


def test_the_demo_refuses_a_burst():
    assert (
        re.findall(r"\d\. (\d+)", python("examples/burst.py", cwd=ROOT))
        == ["200"] * 5 + ["429"] * 3
    )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8")],
    ids=lambda page: page.name,
)
def test_the_examples_in_the_manual_run(page, tmp_path, shared_url, lasting):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    code = code.replace("shared://", f"{shared_url}-")
    if "redis://" in code:
        lasting("redis").admin.flushall()
        code = code.replace("localhost:6379", f"127.0.0.1:{lasting('redis').port}")
    # Workers import the file again, so an example that starts some runs without those after it.
    if guarded := re.search(r'(?m)^if __name__ == "__main__":\n( .*\n)+', code):
        (tmp_path / "workers.py").write_text(code[: guarded.end()], "utf-8")
        python("workers.py", cwd=tmp_path)
        code = code.replace(guarded[0], "")
    (tmp_path / "test_page.py").write_text(code, "utf-8")
    python(*["-m", "pytest"] if "\ndef test_" in code else ["test_page.py"], cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_in_the_manual_lead_somewhere(page):
    def leads_somewhere(file, heading):
        target = page.parent / (file or page.name)
        if not (heading and target.exists()):
            return target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        return heading in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in titles]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8"))
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    modules = ["", ".keys", ".httpx", ".requests", ".prometheus", ".stores"]
    names = [name for it in modules for name in import_module(f"sluicegate{it}").__all__]
    members = dir(import_module("sluicegate").Limiter) + dir(import_module("sluicegate.asgi").Gate)
    names += [name for name in members if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


RUST_LAYERS = [
    *["clock", "key_text", "key", "exec", "decision", "rule", "rate", "policy", "algorithm"],
    *["store", "metrics", "http", "admission", "outbound", "replay", "python"],
]


def rust_sources():
    """Each file's path in `src`, and its code with no comments."""
    for file in sorted((ROOT / "src").rglob("*.rs")):
        yield file.relative_to(ROOT / "src"), re.sub("//.*", "", file.read_text("utf-8"))


def test_rust_modules_use_only_the_layers_below_them():
    upward = []
    for path, code in rust_sources():
        if (own := Path(path.parts[0]).stem) != "lib":
            # One step up from a layer's own file is the crate.
            root = "crate|super" if path.parts[1:] in [(), ("mod.rs",)] else "crate"
            used = re.findall(rf"\b(?:{root})::(\{{[^;]*\}}|\w+)", code.split("mod tests {")[0])
            names = {name for it in used for name in re.findall(r"\w+", it)}
            above = RUST_LAYERS[RUST_LAYERS.index(own) + 1 :]
            upward += [(str(path), name) for name in above if name in names]
    assert upward == []


def test_rust_imports_none_of_our_python_and_the_core_knows_no_drop_in():
    assert [str(path) for path, code in rust_sources() if 'import("sluicegate' in code] == []
    knowing = {path.as_posix() for path, code in rust_sources() if re.search(r"\bcompat", code)}
    assert {path for path in knowing if "/compat/" not in path} == {"python/mod.rs"}
