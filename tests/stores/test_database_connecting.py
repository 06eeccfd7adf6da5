"""URLs, logging in, forks and greenlets."""

import subprocess
import sys
import traceback

import pytest
from support.database_servers import PASSWORD, on, on_each
from support.servers import wait_for

from sluicegate import Limiter, StoreError
from sluicegate._native import forget_recent_stores


def limiter_at(url):
    return Limiter("5/hour", store=url, name="x", on_error="raise")


def python(code, *arguments):
    command = [sys.executable, "-Wignore:This process:DeprecationWarning", "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def refusal(error, url, match):
    with pytest.raises(error, match=match) as raised:
        Limiter("5/hour", store=url, name="x", on_error="allow")
    assert PASSWORD not in "".join(traceback.format_exception(raised.value, limit=0))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://app:{}@127.0.0.1:1/x?table=a;b", "the table must be"),
        ("postgresql://app:x@127.0.0.1:1/x?{}=1", "libpq's own"),
        ("postgresql://app:{}/x", "host:port"),
        ("postgres://app:{}@127.0.0.1:99999/x", "1 to 65535"),
        ("mysql://app:{}@127.0.0.1:1", "one host and a database"),
        ("mysql://app:{}@127.0.0.1:1/x?timeout=nan", "the timeout must be"),
        ("mariadb://app:x@127.0.0.1:1/x?{}", "not supported; use table, timeout, unix_socket"),
        ("mysql://app:{}@127.0.0.1:1/x?ssl_verify_cert=maybe", "true or false"),
        ("sqlite://", "it needs a file"),
        ("sqlite:///:memory:", "it needs a file"),
        ("sqlite://limits.db", "it needs a file"),
        ("memcached://", "write memcached://host"),
        ("memcached://127.0.0.1:1?prefix=a%20b", "the prefix must be"),
        ("mongodb://app:{}@127.0.0.1:1/?w=0", "with w=0"),
        ("mongodb://app:{}@127.0.0.1:1/?colection=x", "option"),
        ("mongodb://app:{}@/x", "host"),
    ],
)
def test_a_malformed_url(url, message):
    refusal(ValueError, url.format(PASSWORD), message)


@pytest.mark.parametrize(
    ("extra", "driver"),
    [
        ("postgresql", "psycopg"),
        ("mysql", "pymysql"),
        ("memcached", "pymemcache"),
        ("mongodb", "pymongo"),
    ],
)
def test_a_missing_driver_names_the_extra(extra, driver, monkeypatch):
    monkeypatch.setitem(sys.modules, driver, None)
    monkeypatch.delitem(sys.modules, f"sluicegate.stores._{extra}", raising=False)
    refusal(ImportError, f"{extra}://127.0.0.1:1/x", rf'pip install "sluicegate\[{extra}\]"')


@on("postgresql", "mysql")
def test_a_wrong_password_or_database_is_an_error(database):
    url = database.url()
    refusal(StoreError, url.replace(PASSWORD, f"{PASSWORD}@/?"), "authentication|Access denied")
    refusal(StoreError, url.replace("?", "_typo?"), "does not exist|Unknown database")
    database.sql("CREATE TABLE orders (id int)")
    refusal(StoreError, database.url("orders"), "column")


@on("postgresql")
def test_an_option_may_hold_an_at_sign_and_a_scheme_may_name_a_driver(database):
    url = database.empty_url().replace("postgresql:", "postgresql+psycopg:")
    assert limiter_at(f"{url}&application_name=app@shop").allow()


@on("postgresql", "mysql")
def test_a_user_who_may_not_create_tables_can_use_one_that_is_there(kind, database):
    login = "PASSWORD" if kind == "postgresql" else "IDENTIFIED BY"
    database.sql(f"CREATE USER guest {login} 'p@ss/wörd'")
    database.sql("CREATE TABLE other (id int)")
    database.sql("GRANT SELECT ON other TO guest")
    url = database.url("granted").replace(f"app:{PASSWORD}", "guest:p%40ss%2Fw%C3%B6rd")
    refusal(StoreError, url, "denied")
    limiter_at(database.url("granted")).allow()
    database.sql("GRANT SELECT, INSERT, UPDATE, DELETE ON granted TO guest")
    assert limiter_at(url).decide().remaining == 3


def test_mongodb_with_a_login(start_database):
    database = start_database("mongodb", flags="--auth")
    with database.admin() as admin:
        admin.admin.command("createUser", "app", pwd=f"{PASSWORD}@", roles=["root"])
    refusal(StoreError, database.url(), "requires authentication")
    url = database.url().replace("//", f"//app:{PASSWORD}@@") + "&authSource=admin"
    refusal(StoreError, url.replace("@@", "@"), "Authentication failed")
    assert limiter_at(url).allow()


def test_memcached_without_cas_is_an_error(start_database):
    refusal(StoreError, start_database("memcached", flags="-C").url(), "without -C")


def test_a_sqlite_file_that_cannot_be_used_is_an_error(tmp_path):
    refusal(StoreError, f"sqlite:///{tmp_path}/missing/limits.db", "unable to open")
    (tmp_path / "notes").write_text("not a database" * 100)
    refusal(StoreError, f"sqlite:///{tmp_path}/notes", "not a database")


def test_a_relative_sqlite_path_is_fixed_when_the_store_is_opened(tmp_path, monkeypatch):
    limiters = []
    for folder in [tmp_path / "a@b", tmp_path / "c"]:
        folder.mkdir()
        monkeypatch.chdir(folder)
        limiters.append(limiter_at("sqlite:///limits.db"))
    assert [limiter.consume(5) for limiter in limiters] == [True, True]
    assert not limiter_at(f"sqlite:///{tmp_path}/a@b/limits.db").allow()


@on("postgresql", "mysql", "memcached")
def test_a_store_that_is_dropped_closes_its_connections(kind, start_database):
    database = start_database(kind)
    limiter = limiter_at(database.url())
    limiter.allow()
    wait_for(lambda: database.count_connections() == 1)
    del limiter
    forget_recent_stores()
    wait_for(lambda: database.count_connections() == 0)


FORKS = """
import os, sluicegate, sys, threading, warnings
warnings.simplefilter("ignore", DeprecationWarning)
limiter = sluicegate.Limiter("1000000/day", store=sys.argv[1], name="x", on_error="raise")
done, counts = threading.Event(), []
def hammer():
    while not done.is_set():
        counts.append(limiter.allow())
limiter.allow()
thread = threading.Thread(target=hammer)
thread.start()
for calls in [0, 20, 20, 20]:
    if not (child := os.fork()):
        sys.exit(not all(limiter.allow() for _ in range(calls)))
    assert os.waitpid(child, 0)[1] == 0
done.set()
thread.join()
print(1000000 - limiter.peek().remaining - sum(counts))
"""


@on_each
def test_a_child_neither_uses_nor_closes_its_parents_connections(database):
    assert python(FORKS, database.empty_url()) == "61\n"


DAEMON = """
import os, sluicegate, sys
limiter = sluicegate.Limiter("5/hour", store=sys.argv[1], name="x", on_error="raise")
limiter.allow()
opened, parent_ended = os.pipe(), os.pipe()
if os.fork():
    os.read(opened[0], 1)
    del limiter
    sys.exit()
limiter.allow()
os.close(parent_ended[1])
os.write(opened[1], b".")
os.read(parent_ended[0], 1)
limiter.allow()
os._exit(0)
"""


@on_each
def test_a_child_goes_on_after_its_parent_has_ended(database):
    python(DAEMON, url := database.empty_url())
    assert limiter_at(url).peek().remaining == 2


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import gevent, sluicegate, sys
limiter = sluicegate.Limiter("50/hour", store=sys.argv[1], name="x", on_error="raise")
print(flush=True)
sys.stdin.readline()
calls = [gevent.spawn(lambda n=n: sum(limiter.allow(n % 2) for _ in range(10))) for n in range(20)]
with gevent.Timeout(0.1, False):
    limiter.allow("given up")
print(sum(call.ready() for call in calls), flush=True)
print(sum(call.get() for call in calls))
"""


@on_each
def test_other_greenlets_run_during_a_wait(database):
    command = [sys.executable, "-c", UNDER_GEVENT, database.empty_url(timeout=600)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as app:
        app.stdout.readline()
        with database.frozen():
            app.stdin.write(b"\n")
            assert app.stdout.readline() == b"0\n"
        assert app.stdout.read() == b"100\n"
