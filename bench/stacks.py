"""carlos-push and its peers, behind one interface: fill the queue, send, or serve a door."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import work
from lab import HERE, Lab, Scope, free_port, wait_for_port

import carlos_push

PEERS = HERE / "peers"
CARLOS = (sys.executable, "-c", "import sys, carlos_push; sys.exit(carlos_push.main())")


class Stack(Scope):
    name: str
    rows: int  # in a full queue: some seconds' worth

    def __init__(self, lab: Lab, edge_port: int) -> None:
        super().__init__()
        self.lab, self.edge_port, self.port = lab, edge_port, free_port()


class Ours(Stack):
    name = "carlos-push"
    rows = 40_000

    def __init__(self, lab: Lab, edge_port: int) -> None:
        super().__init__(lab, edge_port)
        self.db = self.folder / "carlos.db"
        self.env = {
            "CARLOS_DB": str(self.db),
            "CARLOS_APPS_DOMAIN": work.DOMAIN,
            "CARLOS_CONFIG_DIR": str(self.folder / "config"),
            "CARLOS_SNS_TOPICS": work.TOPIC,
            "CARLOS_CONNECT_TO": ",".join(
                f"{suffix}=127.0.0.1:{edge_port}" for suffix in (work.DOMAIN, work.SNS_HOST)
            ),
        }

    def set(self, *_: str) -> None:
        """As a provisioner: the edge checks no signature, so it needs no key."""

    def console(self) -> carlos_push.Console:
        settings = {"apps_domain": work.DOMAIN, "connect_to": self.env["CARLOS_CONNECT_TO"]}
        return carlos_push.Console(self.db, provisioner=self, **settings)

    def register(self, apps: Sequence[str], account: str = work.ACCOUNT) -> None:
        with self.console() as console:
            console.create_account(account)
            for app in apps:
                console.create_app(account, app)
                console.add_identity(account, app, app)
                console.enable_push(account, app, "/mail/events")

    def run(self, *arguments: object) -> None:
        command = [*CARLOS, *map(str, arguments)]
        subprocess.run(command, env=os.environ | self.env, check=True, stdout=subprocess.DEVNULL)

    def fill(self, events: Path) -> None:
        self.run("ingest", events)

    def send(self, command: Sequence[str] = CARLOS) -> None:
        self.daemon = self.spawn(
            *command, "--serve", f"--listen=127.0.0.1:{self.port}", env=self.env
        )
        wait_for_port(self.port)

    def serve(self, *, sending: bool) -> None:
        """The daemon always sends, unless another process is the sender; here, this one is."""
        if not sending:
            self.enter_context(carlos_push.Locks(Path(f"{self.db}-locks")).take(".sender"))
        self.send()


class Peer(Stack):
    """`synced`: taking a job off the queue waits for the disk, as putting one on always does."""

    synced = True
    module: str

    def __init__(self, lab: Lab, edge_port: int) -> None:
        super().__init__(lab, edge_port)
        self.settings = {"edge": edge_port, "ca": str(lab.ca), "sns": str(lab.sns_certificate)}
        self.settings |= {"topic": work.TOPIC, "port": self.port, "redis": 0, "sync": True}

    def register(self, apps: Sequence[str], account: str = "") -> None:
        """A peer knows an app by the caller's name, with no look-up."""

    def env(self, **changes: object) -> dict[str, str]:
        return {"BENCH": json.dumps(self.settings | changes), "PYTHONPATH": str(PEERS)}

    def program(self) -> list[object]:
        return [sys.executable, "-m", self.module]

    def fill(self, events: Path, *, sync: bool = False) -> None:
        if self.spawn(*self.program(), "fill", events, env=self.env(sync=sync)).wait():
            raise SystemExit(f"{self.name} could not fill its queue")

    def serve(self, *, sending: bool) -> None:
        self.open_door()
        wait_for_port(self.port)
        if sending:
            self.send()

    def open_door(self) -> None:
        options = f"--workers 4 --threads 4 --keep-alive 60 --bind 127.0.0.1:{self.port}".split()
        door = f"door:create('{self.module}')"
        self.spawn(sys.executable, "-m", "gunicorn", *options, door, env=self.env())


class NoQueue(Peer):
    name, module, rows = "no queue (http.client)", "no_queue", 40_000

    def fill(self, events: Path, *, sync: bool = False) -> None:
        self._events = events

    def send(self) -> None:
        self.spawn(*self.program(), self._events, env=self.env())


class Huey(Peer):
    name, module, rows = "huey", "huey_tasks", 3_000

    def send(self) -> None:
        options = ["-w", "8", "-k", "process", "-q", "-n", "-d", "0.005", "-m", "0.005"]
        consumer = [sys.executable, "-m", "huey.bin.huey_consumer", "huey_tasks.huey"]
        self.spawn(*consumer, *options, env=self.env(sync=self.synced))


class HueyUnsynced(Huey):
    name, synced, rows = "huey, unsynced dequeue", False, 10_000


class RedisPeer(Peer):
    def __init__(self, lab: Lab, edge_port: int) -> None:
        super().__init__(lab, edge_port)
        self.settings["redis"] = port = free_port()
        options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always".split()
        self.spawn("redis-server", *options, "--save", "", "--auto-aof-rewrite-percentage", 0)
        wait_for_port(port)

    def fill(self, events: Path, *, sync: bool = False) -> None:
        self._appendfsync("no")
        super().fill(events)
        self._appendfsync("always" if self.synced else "everysec")

    def _appendfsync(self, mode: str) -> None:
        command = f"redis-cli -p {self.settings['redis']} config set appendfsync {mode}"
        subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)


class Celery(RedisPeer):
    name, module, rows = "Celery", "celery_tasks", 1_500

    def send(self) -> None:
        options = [
            "-c",
            "8",
            "-l",
            "error",
            "--without-gossip",
            "--without-mingle",
            "--without-heartbeat",
        ]
        self.spawn(
            sys.executable, "-m", "celery", "-A", self.module, "worker", *options, env=self.env()
        )


class CeleryUnsynced(Celery):
    name, synced, rows = "Celery, everysec", False, 6_000


class BullMq(RedisPeer):
    name, rows = "BullMQ", 12_000

    def program(self) -> list[object]:
        return ["node", PEERS / "bullmq.mjs"]

    def send(self) -> None:
        self.spawn(*self.program(), "work", env=self.env())

    def open_door(self) -> None:
        self.spawn(*self.program(), "door", env=self.env())


class BullMqUnsynced(BullMq):
    name, synced, rows = "BullMQ, everysec", False, 30_000
