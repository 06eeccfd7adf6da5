"""A server of each kind of database, with a folder that outlasts a restart."""

import contextlib
import functools
import glob
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from support.servers import Server, free_port, program, wait_for

PASSWORD = "s3same"
# PostgreSQL and Memcached refuse to run as root.
AS_USER = {"user": "nobody"} if os.name == "posix" and os.getuid() == 0 else {}


class DatabaseServer:
    """Unless it is `durable` it never waits for the disk, which tests of decisions need not."""

    space_option = "table"
    is_unprivileged = False

    tls_flags = ""

    def __init__(self, *, durable=False, flags="", tls=False):
        self.durable, self.flags = durable, flags
        self.port, self.server = free_port(), None
        # Not under pytest's folder, which only its owner can enter.
        self.folder = Path(tempfile.mkdtemp(prefix="sluicegate-"))
        if AS_USER:
            shutil.chown(self.folder, **AS_USER)
        if tls:
            self.make_certificates()
            self.flags += f" {self.tls_flags.format(self.folder)}"

    def make_certificates(self) -> None:
        """`own.pem` is for `localhost`, and is signed by `ca.pem` and not by `other.pem`."""
        authority = "-addext keyUsage=keyCertSign"
        signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
        signed += " -addext subjectAltName=DNS:localhost"
        for name, options in ("ca", authority), ("other", authority), ("own", signed):
            command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
            command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
            self.run(program("openssl"), *command.split(), **AS_USER)
        both = [(self.folder / name).read_text() for name in ("own.pem", "own.key")]
        (self.folder / "both.pem").write_text("".join(both))

    def url(self, space="sluicegate", *, port=None, timeout=10):
        options = [f"{self.space_option}={space}", *[f"timeout={timeout}"] * bool(timeout)]
        return f"{self.address(port or self.port)}?{'&'.join(options)}"

    def empty_url(self, **options):
        return self.url(f"t{uuid.uuid4().hex}", **options)

    def install(self):
        pass

    def run(self, *command, **options):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        if self.server is None:
            self.install()
        command, log = f"{self.command()} {self.flags}", self.folder / "log"
        user = AS_USER if self.is_unprivileged else {}
        self.server = Server(command, log, self.port, cwd=self.folder, **user)
        self.server.wait_until_listening()
        wait_for(self.is_ready)
        return self

    def is_ready(self):
        try:
            self.count_connections()
        except Exception:
            assert self.server.process.poll() is None, self.server.log.read_text()
            return False
        return True

    def processes(self):
        """PostgreSQL's workers each lead a group of their own."""
        pid = self.server.process.pid
        workers = []
        for status in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                if f"\nPPid:\t{pid}\n" in status.read_text():
                    workers.append(int(status.parent.name))
        return [pid, *workers]

    def signal(self, number):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self):
        """Returns whether every thread has stopped, which takes a moment."""
        self.signal(signal.SIGSTOP)
        with contextlib.suppress(OSError):
            threads = [it for pid in self.processes() for it in Path(f"/proc/{pid}/task").iterdir()]
            return all(re.search(r"State:\t[TZ]", (it / "status").read_text()) for it in threads)

    @contextlib.contextmanager
    def frozen(self):
        wait_for(self.stop)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def kill(self):
        if self.server is not None and self.server.process.returncode is None:
            wait_for(self.stop)  # So that none can start another meanwhile.
            self.signal(signal.SIGKILL)
            self.server.kill()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder)

    def count_rows(self, space):
        return self.sql(f"SELECT count(*) FROM {space}")[0][0]

    def count_values(self, space):
        """Leaves out the empty rows that probes leave for a moment."""
        return self.count_rows(f"{space} WHERE length(value) > 0")


class PostgreSQL(DatabaseServer):
    is_unprivileged = True
    tls_flags = "-c ssl=on -c ssl_cert_file={0}/own.pem -c ssl_key_file={0}/own.key"

    def address(self, port):
        return f"postgresql://app:{PASSWORD}@127.0.0.1:{port}/postgres"

    def program(self, name):
        return max(glob.glob(f"/usr/lib/postgresql/*/bin/{name}"), default=None) or program(name)

    def install(self):
        (self.folder / "password").write_text(PASSWORD)
        options = "-D data -U app --pwfile password --auth scram-sha-256 --no-sync --no-locale"
        options += " --encoding UTF8"
        self.run(self.program("initdb"), *options.split(), **AS_USER)

    def command(self):
        (self.folder / "data/postmaster.pid").unlink(missing_ok=True)
        settings = f"-c unix_socket_directories= -c fsync={self.durable}"
        settings += " -c dynamic_shared_memory_type=mmap"  # A kill leaves nothing in /dev/shm.
        return f"{self.program('postgres')} -D data -h 127.0.0.1 -p {{port}} {settings}"

    def admin(self):
        import psycopg

        return psycopg.connect(self.address(self.port), autocommit=True)

    def sql(self, statement):
        with self.admin() as admin:
            cursor = admin.execute(statement)
            return cursor.description and cursor.fetchall()

    def count_connections(self):
        clients = "pg_stat_activity WHERE backend_type = 'client backend'"
        return self.count_rows(clients) - 1

    def count_lock_waits(self):
        return self.count_rows("pg_locks WHERE NOT granted")


class Standby(PostgreSQL):
    def __init__(self, primary: PostgreSQL) -> None:
        super().__init__()
        self.primary = primary

    def install(self) -> None:
        source = self.primary.address(self.primary.port)
        options = "-D data --write-recovery-conf --checkpoint fast --no-sync --no-manifest"
        self.run(self.program("pg_basebackup"), "-d", source, *options.split(), **AS_USER)


class PgBouncer(PostgreSQL):
    """In transaction mode. It hands its sessions out in turn, so that nothing can rely on one."""

    def __init__(self, server: PostgreSQL, *settings: str) -> None:
        super().__init__()
        self.behind, self.settings = server, settings

    def install(self) -> None:
        (self.folder / "users").write_text(f'"app" "{PASSWORD}"')
        place = f"host=127.0.0.1 port={self.behind.port}"
        lines = [
            *["[databases]", f"postgres = {place}", f"missing = {place}", "[pgbouncer]"],
            *["listen_addr = 127.0.0.1", f"listen_port = {self.port}", "unix_socket_dir ="],
            *["auth_type = scram-sha-256", "auth_file = users", "pool_mode = transaction"],
            *["server_round_robin = 1", *self.settings],
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines))

    def command(self) -> str:
        return "pgbouncer pgbouncer.ini"


class MariaDB(DatabaseServer):
    tls_flags = "--ssl-cert={0}/own.pem --ssl-key={0}/own.key"

    def address(self, port):
        return f"mysql://app:{PASSWORD}@127.0.0.1:{port}/shop"

    def settings(self):
        user = "--user=root" if AS_USER else ""
        folders = f"--datadir={self.folder}/data --tmpdir={self.folder}"
        return f"--no-defaults {folders} --innodb-log-file-size=16M {user}"

    def install(self):
        self.run(program("mariadb-install-db"), *self.settings().split(), "--skip-test-db")
        (self.folder / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS shop;\n"
            f"CREATE USER IF NOT EXISTS app IDENTIFIED BY '{PASSWORD}';\n"
            "GRANT ALL ON *.* TO app WITH GRANT OPTION;\n"
        )

    def command(self):
        return (
            f"mariadbd {self.settings()} --bind-address=127.0.0.1 --port={{port}}"
            f" --socket={self.folder}/socket --init-file={self.folder}/init.sql"
            f" --skip-name-resolve --innodb-flush-log-at-trx-commit={int(self.durable)}"
        )

    def admin(self):
        import pymysql

        login = {"user": "app", "password": PASSWORD, "database": "shop", "ssl_disabled": True}
        return pymysql.connect(host="127.0.0.1", port=self.port, autocommit=True, **login)

    def sql(self, statement):
        with self.admin() as admin, admin.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall()

    def count_connections(self):
        return self.count_rows("information_schema.processlist WHERE user = 'app'") - 1

    def count_lock_waits(self):
        return self.count_rows("information_schema.processlist WHERE info LIKE 'UPDATE%'")


class SQLite(DatabaseServer):
    def address(self, port):
        return f"sqlite:///{self.folder}/limits.db"

    def start(self):
        return self

    def admin(self):
        import sqlite3

        return contextlib.closing(sqlite3.connect(self.folder / "limits.db", isolation_level=None))

    def sql(self, statement):
        with self.admin() as admin:
            return admin.execute(statement).fetchall()

    @contextlib.contextmanager
    def frozen(self):
        with self.admin() as admin:
            admin.execute("BEGIN IMMEDIATE")
            yield


class Memcached(DatabaseServer):
    space_option = "prefix"
    tls_flags = "-Z -o ssl_chain_cert={0}/own.pem,ssl_key={0}/own.key"
    is_unprivileged = True

    def address(self, port):
        return f"memcached://127.0.0.1:{port}"

    def command(self):
        return "memcached -l 127.0.0.1 -p {port}"

    def ask(self, command):
        with socket.create_connection(("127.0.0.1", self.port)) as admin:
            admin.sendall(f"{command}\r\nquit\r\n".encode())
            with admin.makefile() as reply:
                return reply.read()

    def is_ready(self) -> bool:
        return "-Z" in self.flags or super().is_ready()

    def count_connections(self):
        return int(self.ask("stats").split("curr_connections ")[1].split()[0]) - 1


class MongoDB(DatabaseServer):
    space_option = "collection"
    tls_flags = (
        "--tlsMode allowTLS --tlsCertificateKeyFile both.pem --tlsCAFile ca.pem"
        " --tlsAllowConnectionsWithoutCertificates"
    )

    def address(self, port):
        return f"mongodb://127.0.0.1:{port}/shop"

    def url(self, *space, **options):
        return super().url(*space, **options) + ("" if self.durable else "&w=1")

    def command(self):
        return (
            "mongod --dbpath . --bind_ip 127.0.0.1 --port {port} --nounixsocket --quiet"
            " --wiredTigerCacheSizeGB 0.25 --setParameter ttlMonitorSleepSecs=1"
        )

    def admin(self):
        import pymongo

        return pymongo.MongoClient("127.0.0.1", self.port, directConnection=True)

    def count_values(self, space):
        with self.admin() as admin:
            return admin.shop[space].count_documents({"value": {"$ne": b""}})

    def is_ready(self):
        with self.admin() as admin:
            return admin.admin.command("ping")


KINDS = {
    "postgresql": PostgreSQL,
    "mysql": MariaDB,
    "sqlite": SQLite,
    "memcached": Memcached,
    "mongodb": MongoDB,
}


@contextlib.contextmanager
def starting():
    """Gives a function that starts a server of a kind, and ends them all."""
    with contextlib.ExitStack() as stack:

        def start(kind, **options):
            return stack.enter_context(contextlib.closing(KINDS[kind](**options))).start()

        yield start


@pytest.fixture
def start_database():
    with starting() as start:
        yield start


@pytest.fixture(scope="session")
def lasting_database():
    """Servers that many tests share, each started when it is first asked for."""
    with starting() as start:
        yield functools.cache(start)


@pytest.fixture
def start_beside() -> Iterator[Callable[[DatabaseServer], DatabaseServer]]:
    """Starts a server that depends on another, such as a standby."""
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(server)).start()


@pytest.fixture
def database(kind, lasting_database):
    return lasting_database(kind)


def on(*kinds):
    return pytest.mark.parametrize("kind", kinds)


over_a_network = on("postgresql", "mysql", "memcached", "mongodb")
on_each = on(*KINDS)
