"""`sluicegate replay`, and what the command does for every subcommand."""

import contextlib
import gzip
import json
import os
import random
import re
import signal
import subprocess
import sys
from datetime import datetime, timedelta, timezone

import pytest
from support.servers import program

from sluicegate import Limiter, ManualClock
from sluicegate.cli import main

START = 1_706_745_000  # Ten minutes before February 2024.
COMMAND = [sys.executable, "-m", "sluicegate", "replay"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


def line(second, client="192.0.2.1", zone=0, before="{} - -", after='200 5 "-" "curl/8"'):
    time = datetime.fromtimestamp(START + second, timezone(timedelta(hours=zone)))
    return f'{before.format(client)} [{time:%d/%b/%Y:%H:%M:%S %z}] "GET / HTTP/1.1" {after}\n'


def traffic(requests=4000, clients=30):
    dice = random.Random(1)
    seconds = sorted(dice.randrange(1200) for _ in range(requests))
    return [(second, f"192.0.2.{int(clients * dice.random() ** 3)}") for second in seconds]


TRAFFIC = traffic()
LINES = [line(*request) for request in TRAFFIC]
TEXT = "".join(LINES)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Writes each log, and gives the status, the output and the complaints."""
    monkeypatch.chdir(tmp_path)

    def run(*logs, options=()):
        names = [f"access.log.{nth}" for nth in range(len(logs))]
        for name, log in zip(names, logs, strict=True):
            (tmp_path / name).write_bytes(log if isinstance(log, bytes) else log.encode())
        return main(["replay", *names, *options]), *capsys.readouterr()

    return run


@pytest.fixture
def report(run):
    def report(*logs, options=("--rate", "20/minute")):
        status, output, complaints = run(*logs, options=[*options, "--json"])
        assert status == 0, complaints
        return json.loads(output)

    return report


@pytest.mark.parametrize(
    "algorithm", ["sliding-log", "weighted-counter", "fixed-window", "leaky-bucket"]
)
def test_each_rate_refuses_what_a_limiter_would(report, algorithm):
    rates = ["20/minute", "2/second; 15/minute", "10/minute burst 3", "50/month", "0/second"]
    found = report(TEXT, options=[*(f"--rate={rate}" for rate in rates), "--algorithm", algorithm])
    for rate, result in zip(rates, found["rates"], strict=True):
        clock, refused = ManualClock(), []
        limiter = Limiter(rate, algorithm=algorithm, clock=clock)
        for second, client in TRAFFIC:
            clock.advance(START + second - clock())
            refused += [] if limiter.allow(client) else [client]
        assert result == {
            "rate": rate,
            "refused_requests": len(refused),
            "refused_requests_share": len(refused) / 4000,
            "refused_clients": len(set(refused)),
            "refused_clients_share": len(set(refused)) / 30,
        }


@pytest.mark.parametrize(
    ("rate", "span", "seconds"), [("9/min", "minute", 60), ("9/1.5s; 5/h", "1.5 seconds", 1.5)]
)
def test_a_peak_is_the_most_in_any_span_of_the_first_rule(report, rate, span, seconds):
    found = report(TEXT, options=["--rate", rate])
    peaks = {}
    for client in {client for _, client in TRAFFIC}:
        times = [second for second, sender in TRAFFIC if sender == client]
        peaks[client] = max(sum(0 <= b - a < seconds for b in times) for a in set(times))
    assert found["peak_span"] == span
    assert [busy["peak"] for busy in found["busiest"]] == sorted(peaks.values())[:-6:-1]
    assert all(peaks[busy["client"]] == busy["peak"] for busy in found["busiest"])
    assert sum(band["clients"] for band in found["peaks"]) == 30
    for band in found["peaks"]:
        assert band["clients"] == sum(band["from"] <= peak <= band["to"] for peak in peaks.values())


@pytest.mark.parametrize(
    "logs",
    [
        pytest.param([TEXT.replace("\n", "\r\n")], id="crlf"),
        pytest.param([TEXT.replace("\n", "\r")], id="cr"),
        pytest.param(["\ufeff" + TEXT.replace("\n", "\n \n").strip()], id="bom and blanks"),
        pytest.param([TEXT.replace("curl", "é").encode("latin-1")], id="not UTF-8"),
        pytest.param([TEXT.replace("curl", "x" * 300_000, 3)], id="huge lines"),
        pytest.param(["".join(line(*r, after="200 -") for r in TRAFFIC)], id="common"),
        *(
            pytest.param(["".join(line(*r, before=before) for r in TRAFFIC)], id=before)
            for before in [
                "shop.example:443 {} - -",
                "shop.example {} - ann",
                "{} - Ann [admin] - Lee",
                "{} ident ann",
                "::ffff:{} - -",
                "203.0.113.9, {} - -",
                "Feb  1 00:00:00 web nginx[12]: {} - -",
            ]
        ),
        pytest.param(["".join(line(*r, zone=r[0] % 9 * 2.5 - 9) for r in TRAFFIC)], id="zones"),
        pytest.param(["".join(random.Random(1).sample(LINES, 4000))], id="out of order"),
        pytest.param(
            ["".join(LINES[at : at + 1000]) for at in (3000, 0, 2000, 1000)], id="rotated"
        ),
        pytest.param(
            [gzip.compress("".join(LINES[::2]).encode()), "", "".join(LINES[1::2])], id="gz"
        ),
        pytest.param(
            [gzip.compress(TEXT[:9999].encode()) + gzip.compress(TEXT[9999:].encode())],
            id="members",
        ),
    ],
)
def test_the_same_traffic_in_any_form_gives_the_same_report(report, logs):
    assert report(*logs) == report(TEXT)


def test_logs_too_long_to_hold_are_merged_by_time(report):
    def stretch(seconds, client=None):
        return "".join(line(second, client or f"h{second % 2}.example") * 200 for second in seconds)

    # Each client sends 200 in every other second. Long requests are logged five minutes late.
    early = stretch(range(300))
    late = stretch([*range(600, 900), *range(300, 600), *range(900, 1500)])
    options = ["--rate", "6000/minute", "--rate", "5999/minute"]
    found = report(late, stretch(range(0, 1500, 2), "other"), early, options=options)
    assert [rate["refused_requests"] for rate in found["rates"]] == [0, 3 * 25]
    assert (found["requests"], found["out_of_order_lines"]) == (450_000, 0)

    joined = report(stretch(range(9000, 10500)) + stretch(range(1500)), options=options)
    assert joined["rates"][0]["refused_requests"] == 0
    assert joined["out_of_order_lines"] > 0


def test_clients_are_told_apart_as_a_gate_does(report):
    hosts = ["2001:db8:0:1::1", "2001:db8:0:ff::2", "2001:db8:0:100::1"]
    hosts += ["Crawler.example", "crawler.example", "unix:", "-"]
    found = report("".join(line(0, host) for host in hosts))
    assert {busy["client"]: busy["requests"] for busy in found["busiest"]} == {
        "2001:db8::/56": 2,
        "2001:db8:0:100::/56": 1,
        "crawler.example": 2,
        "-": 2,
    }


@pytest.mark.parametrize(
    ("peaks", "rate", "refused"),
    [
        ([*range(1, 13)] * 10, "20/minute", 0),
        ([*range(1, 13)] * 4 + [400, 900], "20/minute", 2),
        ([1] * 300 + [*range(2, 40)], "100/minute", 0),
        ([3], "5/minute", 0),
    ],
)
def test_the_suggestion_suits_the_crowd_and_not_the_scrapers(report, peaks, rate, refused):
    log = "".join(line(0, f"host-{nth}") * peak for nth, peak in enumerate(peaks))
    assert report(log, options=())["suggestion"] == {"rate": rate, "refused_clients": refused}
    assert report(log, options=["--rate", rate])["rates"][0]["refused_clients"] == refused


def test_the_text_has_the_shares_the_chart_and_the_suggestion(run):
    log = line(0) * 4 + line(61, "192.0.2.2") + line(62, "192.0.2.3")
    assert run(log, options=["--rate", "3/minute"]) == (
        0,
        f"""\
6 requests from 3 clients, 2024-01-31 23:50 to 2024-01-31 23:51 UTC
0 lines could not be read

Rate       Requests refused   Clients refused
3/minute         1 (16.67%)        1 (33.33%)

Peak per minute   Clients
1                       2  {"#" * 40}
2                       0
3                       0
4 to 5                  1  {"#" * 20}

Busiest clients   Peak per minute   Requests
192.0.2.1                       4          4
192.0.2.2                       1          1
192.0.2.3                       1          1

Suggested limit: 10/minute, which refuses 0 (0.00%) of the clients
""",
        "",
    )


def test_unread_lines_are_counted_and_stay_text(run, report):
    bad = [
        "\x1b]0;title\x07\u202e\n",
        line(0, "\x1b[31mred"),
        line(0, ".2.1"),
        line(0).replace("31/Jan", "31/Feb"),
        line(0).replace("2024", "9999"),
        "\0" * 200_000 + "\n",
    ]
    log = line(0) + "".join(bad) + line(1)
    assert (report(log)["requests"], report(log)["unread_lines"]) == (2, 6)
    _, output, complaints = run(log)
    assert "6 lines could not be read" in output
    assert r"6 lines of access.log.0, starting with line 2: '\x1b]0;title\x07\u202e'" in complaints
    assert (output + complaints).replace("\n", "").isprintable()


def test_a_gzip_that_is_cut_short_gives_what_it_has(run):
    packed = gzip.compress(TEXT.encode())
    status, output, complaints = run(packed[: len(packed) // 2], options=["--json"])
    assert (status, json.loads(output)["damaged_files"]) == (0, ["access.log.0"])
    assert 1500 < json.loads(output)["requests"] < 2500
    assert "access.log.0 is cut short" in complaints


def test_a_file_named_twice_counts_once(report):
    assert report(TEXT, options=["./access.log.0"])["requests"] == 4000


@pytest.mark.parametrize(
    ("log", "options", "cause"),
    [
        ("", [], "the log is empty"),
        ('{"ip": "192.0.2.1"}', [], "common or combined format"),
        (TEXT[:500].encode("utf-16"), [], r"line 1: '\ufffd\ufffd1\x00"),
        ("", ["no\x1b.log"], r"no\x1b.log: No such file"),
        ("", ["--rate", "2/fortnight"], 'unknown unit "fortnight"'),
        ("", ["--rate", "1/s; 2 concurrent"], "which requests overlapped"),
        ("", ["--rate", "5/250ms"], "whole seconds"),
        ("", ["--rate", "1/s", "--algorithm", "magic"], "unknown algorithm"),
        ("", ["--algorithm", "token-bucket"], "needs a --rate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_one_line(run, log, options, cause):
    status, output, complaints = run(log, options=options)
    assert (status, output, complaints.count("\n")) == (1, "", 1)
    assert cause in complaints


@pytest.mark.parametrize("arguments", [[], ["replay"], ["frobnicate"]])
def test_a_usage_error_is_one_line_too(arguments):
    done = subprocess.run([program("sluicegate"), *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "--help" in done.stderr


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_standard_input_with_no_bar_off_a_terminal(pack):
    done = subprocess.run([*COMMAND, "-", "--json"], input=pack(TEXT.encode()), capture_output=True)
    assert (json.loads(done.stdout)["requests"], done.stderr) == (4000, b"")


@posix
def test_a_terminal_gets_a_bar_that_is_then_wiped(tmp_path):
    (tmp_path / "log").write_text(TEXT)
    ours, theirs = os.openpty()
    subprocess.run([*COMMAND, tmp_path / "log"], stdout=subprocess.DEVNULL, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while part := terminal.read(1000):
            shown += part
    assert re.fullmatch(rb"(\r\[#* *\] +\d+%  0 MB)+\r +\r", shown)


@posix
@pytest.mark.parametrize("status", [130, 141], ids=["Ctrl-C", "broken pipe"])
def test_it_ends_quietly(status):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "-"], bufsize=0, **pipes) as process:
        process.stdout.close()
        process.stdin.write(TEXT.encode())  # More than a pipe holds, so it has started reading.
        process.send_signal(signal.SIGINT) if status == 130 else process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", status)
