"""Reading a policy file, and following its edits."""

import os
import time

import pytest

from sluicegate import _policy, keys
from sluicegate._policy import PolicyFile, Setting

API = '[limits.api]\nrate = "100/minute"\n'
BOTH = API + '\n[limits.login]\nrate = "5/hour"\nkey = "header:X-User"\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "limits.toml"


def save(path, text, seconds_ago=5):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    os.utime(path, (time.time() - seconds_ago,) * 2)
    return path


def test_the_settings_are_read(path):
    limits = PolicyFile(save(path, BOTH + 'algorithm = "token-bucket"\n')).limits
    assert limits["api"] == Setting("100/minute", None, None)
    rate, key, algorithm = limits["login"]
    assert (rate, algorithm) == ("5/hour", "token-bucket")
    assert key({"headers": [(b"x-user", b"ann")]}) == "ann"


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("client_address", keys.client_address),
        ("Client address", keys.client_address),
        ("address", keys.client_address),
        ("IP", keys.client_address),
        (" everyone ", keys.everyone),
    ],
)
def test_spellings_of_a_key(path, text, key):
    assert PolicyFile(save(path, f'{API}key = "{text}"')).limits["api"].key is key


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + BOTH,
        BOTH.replace("\n", "\r\n"),
        BOTH.replace('"', "'").replace("header:", "Header: ").strip(),
        BOTH.replace("\n", "  # é\n\t"),
        'limits.api.rate="100/minute"\nlimits.login={rate="5/hour", key="header:X-User"}',
    ],
)
def test_a_file_as_people_save_it(path, text):
    assert PolicyFile(save(path, text)).limits == PolicyFile(save(path, BOTH)).limits


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (API + 'rat = "1/s"', 3, 'unknown setting "rat" in the limit "api"'),
        (API + '\n[limit.b]\nrate = "1/s"', 4, 'unknown setting "limit"'),
        ('\n\n[limits.a]\nrate = "2/fortnight"', 4, 'unknown unit "fortnight"'),
        ("[limits.a]\nrate = 100", 2, "rate must be a string"),
        ("[limits.a]\nrate = 100/minute", 2, "invalid TOML"),
        ("[limits.a]\nrate = “100/minute”", 2, "straight quotes"),
        (API + "[limits.b]\n", 3, 'the limit "b" has no rate'),
        (API + API, 3, "duplicate"),
        (API + 'key = "cookie:id"', 3, 'unknown key "cookie:id"'),
        (API + 'key = "header:"', 3, "a header's name"),
        (API + 'key = "header:X Key"', 3, "a header's name"),
        (API + 'algorithm = "magic"', 3, 'unknown algorithm "magic"'),
        ('[limits]\napi = "1/s"', 2, '"api" must be a table'),
        ('[[limits]]\nrate = "1/s"', 1, '"limits" must be a table'),
        ('[limits.api.v2]\nrate = "1/s"', 1, '[limits."api.v2"]'),
        ('[limits.""]\nrate = "1/s"', 1, "must not be empty"),
        ('[limits.-]\nrate = "1/s"', 1, 'start with "-"'),
        (API.encode() + b"# caf\xe9", 3, "UTF-8"),
        (API.encode("utf-16"), 1, "UTF-8"),
        (" \n", 1, "the file is empty"),
        pytest.param(API + "#" * 2**20, 3, "maximum of 1 MB", id="huge"),
        pytest.param("a = " + "[" * 100_000, 1, "invalid TOML", id="deep"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(path, text, line, cause):
    with pytest.raises(ValueError) as raised:
        PolicyFile(save(path, text))
    assert str(raised.value).startswith(f"{path}, line {line}: ")
    assert cause in str(raised.value)


def test_what_is_no_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"limits\.toml"):
        PolicyFile(path)
    with pytest.raises(OSError, match="not a regular file"):
        PolicyFile(path.parent)


def test_the_callers_check_names_the_line(path):
    def check(rate):
        if "hour" in rate:
            raise ValueError("too slow")

    with pytest.raises(ValueError, match="line 5: too slow"):
        PolicyFile(save(path, BOTH), check=check)


def test_only_a_change_of_limits_is_a_change(path):
    policy = PolicyFile(save(path, BOTH))
    assert not policy.refresh()
    save(path, "# A comment.\n" + BOTH)
    assert not policy.refresh()
    before = save(path, BOTH).stat()
    assert not policy.refresh()
    os.utime(save(path, BOTH.replace("100", "200")), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [policy.refresh(), policy.refresh()] == [True, False]
    assert policy.limits["api"].rate == "200/minute"
    save(path, "# None for now.\n")
    assert policy.refresh()
    assert policy.limits == {}


@pytest.mark.parametrize("text", [API + "oops", "", None])
def test_a_bad_edit_is_logged_once_and_changes_nothing(path, caplog, text):
    policy = PolicyFile(save(path, BOTH))
    path.unlink() if text is None else save(path, text)
    assert [policy.refresh() for _ in range(3)] == [False] * 3
    assert list(policy.limits) == ["api", "login"]
    [record] = caplog.records
    assert record.name == "sluicegate"
    assert str(path) in record.message
    save(path, API)
    assert policy.refresh()
    assert list(policy.limits) == ["api"]


def test_a_save_in_progress_lifts_nothing(path, caplog):
    policy = PolicyFile(save(path, BOTH))
    before = policy.limits
    for length in range(len(BOTH) + 1):
        save(path, BOTH[:length], seconds_ago=0)
        assert not policy.refresh()
    assert (policy.limits, caplog.records) == (before, [])


def test_a_file_that_is_saved_over_and_over_is_taken_up(path):
    policy = PolicyFile(save(path, BOTH))
    save(path, API, seconds_ago=0)
    assert not policy.refresh()
    time.sleep(_policy.SETTLING_SECONDS)
    save(path, API, seconds_ago=0)
    assert policy.refresh()


def test_a_swapped_link_is_followed_from_any_folder(tmp_path, path, monkeypatch):
    path.symlink_to(save(tmp_path / "old", BOTH))
    monkeypatch.chdir(tmp_path)
    policy = PolicyFile("limits.toml")
    monkeypatch.chdir(tmp_path.parent)
    (tmp_path / "link").symlink_to(save(tmp_path / "new", API))
    (tmp_path / "link").replace(path)
    assert policy.refresh()
    assert list(policy.limits) == ["api"]
