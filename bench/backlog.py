"""Large databases, built once and copied for each run."""

import functools
import os
import shutil
import time
from pathlib import Path

import work
from edges import TimingEdge
from lab import Lab
from stacks import Ours

HEALTHY = "healthy"


@functools.cache
def _build(lab: Lab, apps: int, rows: int) -> tuple[Path, float]:
    with TimingEdge(lab) as edge, Ours(lab, edge.port) as stack:
        noisy = work.app_names(apps, "bad")
        stack.register([HEALTHY])
        stack.register(noisy, "noisy")
        with stack.console() as console:
            console.ingest(work.event(HEALTHY))
            console.send_due()
        stack.fill(work.write_events(stack.folder / "events", noisy, rows))
        return Path(shutil.move(stack.db, lab.folder / f"{apps}-{rows}.db")), time.time()


def install(stack: Ours, apps: int, rows: int) -> float:
    """Give a stack one healthy app, and `apps` bad ones with a backlog. Returns when that ended."""
    path, built_at = _build(stack.lab, apps, stack.lab.sized(rows))
    shutil.copy(path, stack.db)
    os.sync()
    return built_at
