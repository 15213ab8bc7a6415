"""What carlos-push costs beside the sending: reads on a large database, idling, and start-up."""

import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import backlog
import work
from lab import HERE, Lab, cpu_seconds
from stacks import Ours
from throughput import memory


def _milliseconds(action: Callable[[], object], repeats: int) -> float:
    return 1000 * statistics.median(timeit.repeat(action, number=1, repeat=repeats))


def reads(lab: Lab, kind: type[Ours], rows: int) -> dict:
    with kind(lab, 1) as stack:
        backlog.install(stack, 40, rows)
        with stack.console() as console:

            def page(**filters: str):
                return console.events("noisy", "bad0", limit=20, **filters)

            sample = page().events[-1]
            actions = {
                "pass": console._sender._pass,
                "status": lambda: console.push_status("noisy", "bad0"),
                "log": page,
                "log --type": lambda: page(type=sample["type"]),
                "log --type, none": lambda: page(type="Reject"),
                "log --to": lambda: page(to=sample["recipients"][0]),
                "log --message": lambda: page(message=sample["message_id"]),
                "log --since": lambda: page(since="7d"),
                "metrics": console.metrics,
            }
            return {f"{name} ms": _milliseconds(action, 200) for name, action in actions.items()}


def idle(lab: Lab, kind: type[Ours]) -> dict:
    seconds = 30 * lab.scale
    with kind(lab, 1) as stack:
        stack.register(work.app_names(lab.sized(10_000)))
        stack.send()
        time.sleep(1)
        before = cpu_seconds(stack.daemon.pid)
        time.sleep(seconds)
        share = (cpu_seconds(stack.daemon.pid) - before) / seconds
        return {"% of a core": 100 * share} | memory(stack)


def start_up(lab: Lab, kind: type[Ours]) -> dict:
    status = ["email", "events", "push", "--app", "app0"]
    commands = {
        "imports": [sys.executable, "-c", "import sqlite3, argparse, nacl.signing, urllib.request"],
        "installed": [Path(sys.executable).with_name("carlos-push"), *status],
        "script": [sys.executable, HERE.parent / "carlos_push.py", *status],
    }
    with kind(lab, 1) as stack:
        stack.register(["app0"])
        how = {"env": os.environ | stack.env, "check": True, "stdout": subprocess.DEVNULL}
        return {
            f"{name} ms": _milliseconds(lambda c=command: subprocess.run(c, **how), lab.sized(20))
            for name, command in commands.items()
        }
