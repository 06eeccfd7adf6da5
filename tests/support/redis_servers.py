"""Redis and Valkey in each of their forms, and a proxy that can spoil a connection."""

import contextlib
import select
import socket
import threading
import time
import uuid

import pytest
import redis

from support.servers import Server, free_port, wait_for


class Fleet:
    """Starts servers of one product, and ends them all."""

    def __init__(self, product, folder):
        self.product, self.folder, self.servers = product, folder, []

    def start(self, *settings, port=None, sentinel=False):
        port = port or free_port()
        folder = self.folder / uuid.uuid4().hex[:8]
        folder.mkdir()
        lines = ["bind 127.0.0.1", f"port {port}", *([] if sentinel else ['save ""']), *settings]
        (folder / "conf").write_text("\n".join(lines).replace("{port}", str(port)))
        command = f"{self.product}-server ./conf {'--sentinel' * sentinel}"
        server = Server(command, folder / "log", port=port, cwd=folder)
        self.servers.append(server)
        server.url = f"redis://127.0.0.1:{port}"
        server.admin = redis.Redis("127.0.0.1", port, decode_responses=True, protocol=2)
        server.wait_until_listening()
        return server

    def replica_of(self, master, *settings):
        master.admin.config_set("repl-diskless-sync-delay", 0)
        replica = self.start(f"replicaof 127.0.0.1 {master.port}", *settings)
        wait_for(lambda: replica.admin.info("replication")["master_link_status"] == "up")
        return replica

    def cluster(self, shards=3):
        settings = ["cluster-enabled yes", "cluster-require-full-coverage no"]
        buses = [free_port() for _ in range(shards)]
        nodes = [self.start(*settings, f"cluster-port {bus}") for bus in buses]
        for nth, node in enumerate(nodes):
            slots = nth * 16384 // shards, (nth + 1) * 16384 // shards - 1
            node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.admin.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        ready = {"cluster_state:ok", "cluster_slots_ok:16384"}
        for node in nodes:
            wait_for(
                lambda node=node: (
                    ready <= set(node.admin.execute_command("CLUSTER", "INFO").split())
                )
            )
        return nodes

    def close(self):
        for server in self.servers:
            server.admin.close()
            server.kill()


@pytest.fixture(params=["redis", "valkey"])
def fleet(request, tmp_path):
    with contextlib.closing(Fleet(request.param, tmp_path)) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def lasting(tmp_path_factory):
    """Servers that many tests share, each started when it is first asked for."""
    fleets = {
        product: Fleet(product, tmp_path_factory.mktemp(product)) for product in ["redis", "valkey"]
    }
    started = {}

    def get(kind):
        if kind not in started:
            started[kind] = fleets["redis"].cluster() if kind == "cluster" else fleets[kind].start()
        return started[kind]

    yield get
    for fleet in fleets.values():
        fleet.close()


@pytest.fixture
def redis_url(lasting):
    return f"{lasting('redis').url}?prefix={uuid.uuid4().hex}&timeout=10"


@pytest.fixture
def valkey_url(lasting):
    return f"valkey://127.0.0.1:{lasting('valkey').port}?prefix={uuid.uuid4().hex}&timeout=10"


@pytest.fixture
def cluster_url(lasting):
    return f"redis+cluster://127.0.0.1:{lasting('cluster')[0].port}?prefix={uuid.uuid4().hex}&timeout=10"


class Proxy:
    """Counts round trips, and can lose, split or hold back the replies."""

    def __init__(self, port):
        self.target = port
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self.trips = 0
        self.on_reply = "pass"  # Or "swallow", "trickle" or "hang up".
        self.may_reply, self.has_reply = threading.Event(), threading.Event()
        self.may_reply.set()
        self.running = True
        self.thread = threading.Thread(target=self.relay)
        self.thread.start()

    def relay(self):
        peers, clients, waiting = {}, set(), set()
        while self.running:
            for source in select.select([self.listener, *peers], [], [], 0.02)[0]:
                if source is self.listener:
                    client, server = (
                        source.accept()[0],
                        socket.create_connection(("127.0.0.1", self.target)),
                    )
                    peers |= {client: server, server: client}
                    clients.add(client)
                elif source in peers:
                    data = b""
                    with contextlib.suppress(ConnectionError):
                        data = source.recv(1 << 20)
                    action = "pass" if source in clients else self.on_reply
                    if not data or action == "hang up":
                        peers.pop(peers[source]).close()
                        peers.pop(source).close()
                    elif action == "trickle":
                        peers[source].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        for start in range(0, len(data), 7):
                            peers[source].sendall(data[start : start + 7])
                            time.sleep(0.0005)  # A slow network.
                    elif action == "pass":
                        if source not in clients:
                            self.has_reply.set()
                            self.may_reply.wait()
                        self.trips += source in clients and source not in waiting
                        waiting = waiting - {peers[source]} | {source}
                        with contextlib.suppress(ConnectionError):
                            peers[source].sendall(data)
        for connection in [self.listener, *peers]:
            connection.close()

    @contextlib.contextmanager
    def holding_replies(self):
        """Gives an event that is set once there is one."""
        self.may_reply.clear()
        self.has_reply.clear()
        try:
            yield self.has_reply
        finally:
            self.may_reply.set()

    def close(self):
        self.running = False
        self.thread.join()


@pytest.fixture
def proxy(lasting):
    lasting("redis").admin.flushall()
    with contextlib.closing(Proxy(lasting("redis").port)) as proxy:
        yield proxy
