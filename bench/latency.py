"""What a healthy app waits, door to edge, at 100 events a second: alone, and beside trouble."""

import json
import math
import sqlite3
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import backlog
import load
import work
from edges import TimingEdge
from lab import Lab, wait_until
from stacks import Ours, Stack
from throughput import memory

RATE, SECONDS, GRACE_SECONDS = 100, 15, 5
PEER_BACKLOG = 10_000


class Traffic:
    """Signed events for the healthy app, sent at a steady rate."""

    def __init__(self, lab: Lab, seconds: float) -> None:
        events = [work.event(backlog.HEALTHY) for _ in range(lab.sized(RATE * seconds) + 20)]
        self._ids = [json.loads(event)["mail"]["messageId"] for event in events]
        self._requests = list(map(lab.sns.request, events))

    def warm_up(self, stack: Stack) -> None:
        """The first events pay for the certificate's fetch and the TLS handshake."""
        load.call(stack.port, self._requests[:10], callers=1, rate=20)
        del self._requests[:10], self._ids[:10]

    def send(self, stack: Stack, edge: TimingEdge, stop: Callable[[], bool] = lambda: False):
        """Milliseconds to each answer and to each arrival, sorted; infinite if it never came."""
        sent = load.call(stack.port, self._requests, callers=8, rate=RATE, stop=stop)
        over = load.for_seconds(GRACE_SECONDS)
        wait_until(lambda: len(edge.arrivals()) >= len(sent) + 10 or over(), "the arrivals")
        arrivals = edge.arrivals()
        waits = [arrivals.get(self._ids[e.index], math.inf) - e.sent for e in sent]
        answers = [e.answered - e.sent for e in sent]
        return sorted(s * 1000 for s in answers), sorted(s * 1000 for s in waits)


def door_to_edge(lab: Lab, kind: type[Stack], trouble: bool = False) -> dict:
    traffic = Traffic(lab, SECONDS)
    with TimingEdge(lab) as edge, kind(lab, edge.port) as stack:
        if not trouble:
            stack.register([backlog.HEALTHY])
        elif isinstance(stack, Ours):
            backlog.install(stack, 40, 1_000_000)
        else:
            bad = work.app_names(40, "bad")
            stack.fill(work.write_events(stack.folder / "events", bad, PEER_BACKLOG))
        stack.serve(sending=True)
        traffic.warm_up(stack)
        if not trouble:
            wait_until(lambda: len(edge.arrivals()) >= 10, "the workers")
        _, waits = traffic.send(stack, edge)
        figures = {f"p{p} ms": waits[len(waits) * p // 100] for p in (50, 99)}
        return (
            figures
            | {"% arrived": 100 * sum(map(math.isfinite, waits)) / len(waits)}
            | memory(stack)
        )


def _pruned(stack: Ours, before: float) -> None:
    def gone() -> bool:
        time.sleep(0.5)
        with closing(sqlite3.connect(stack.db)) as db:
            return not db.execute("SELECT 1 FROM events WHERE received_at < ?", [before]).fetchone()

    wait_until(gone, "the prune", 900)


def upheaval(lab: Lab, kind: type[Ours], job: str) -> dict:
    """The longest waits while one app's 1,000,000 rows are given up, purged or pruned."""
    traffic, app = Traffic(lab, 5 if job == "give up" else 300), ("-a", "noisy", "--app", "bad0")
    with TimingEdge(lab) as edge, kind(lab, edge.port) as stack, ThreadPoolExecutor() as pool:
        built_at = backlog.install(stack, 1, 1_000_000)
        # To prune now, the daemon is told to keep only what is younger than the backlog.
        keep = f"c.KEEP_EVENTS = {time.time() - built_at}; " if job == "prune" else ""
        stack.send([sys.executable, "-c", f"import carlos_push as c; {keep}c.main()"])
        traffic.warm_up(stack)

        def do_job() -> float:
            time.sleep(0.5)
            began = time.monotonic()
            if job == "prune":
                _pruned(stack, built_at)
            else:
                stack.run("apps", "delete", *app)
            if job == "purge":
                stack.run("apps", "purge", *app, "--yes")
            took = time.monotonic() - began
            time.sleep(0.5)
            return took

        running = pool.submit(do_job)
        answers, waits = traffic.send(stack, edge, running.done)
        figures = {"longest answer ms": answers[-1], "longest door to edge ms": waits[-1]}
        return figures | {"job s": running.result()} | memory(stack)
