"""Runs each measure on each stack in turn, and prints medians with their spread."""

import argparse
import math
import statistics
from collections import defaultdict
from functools import partial

import faults
import footprint
import latency
import recipes
import stacks as s
import throughput
from lab import Lab

OURS = [s.Ours]
QUEUES = [s.Ours, s.Huey, s.Celery, s.BullMq]
UNSYNCED = [s.HueyUnsynced, s.CeleryUnsynced, s.BullMqUnsynced]
FASTEST = [s.Ours, s.HueyUnsynced, s.BullMq, s.NoQueue]
MEASURES = {
    "drain": (throughput.drain, [*QUEUES, *UNSYNCED, s.NoQueue]),
    "drain-request-ids": (partial(throughput.drain, ids=True), FASTEST),
    "drain-one-app": (partial(throughput.drain, apps=1, rows=10_000), FASTEST),
    "drain-10000-apps": (partial(throughput.drain, apps=10_000, rows=10_000), FASTEST),
    "drain-20ms": (partial(throughput.drain, delay=0.02, rows=1_600), FASTEST),
    "intake": (throughput.intake, [s.Ours, s.Huey]),
    "end-to-end": (throughput.end_to_end, [s.Ours, s.Huey, s.HueyUnsynced]),
    "batch-flood": (throughput.batch_flood, OURS),
    "ingest": (throughput.ingest, [s.Ours, s.Huey]),
    "latency": (latency.door_to_edge, QUEUES),
    "latency-in-trouble": (partial(latency.door_to_edge, trouble=True), QUEUES),
    "reads-10000": (partial(footprint.reads, rows=10_000), OURS),
    "reads-1000000": (partial(footprint.reads, rows=1_000_000), OURS),
    "give-up": (partial(latency.upheaval, job="give up"), OURS),
    "purge": (partial(latency.upheaval, job="purge"), OURS),
    "prune": (partial(latency.upheaval, job="prune"), OURS),
    "idle": (footprint.idle, OURS),
    "start-up": (footprint.start_up, OURS),
}
# These are run once, and only when named.
CHECKS = {
    "kills": faults.kills,
    "full-disk": faults.full_disk,
    "stalls": faults.stalls,
    "soak": faults.soak,
    "litestream": recipes.litestream,
    "aws": recipes.aws,
}


def figure(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def report(lab: Lab, name: str, runs: int, ours_only: bool) -> None:
    measure, kinds = MEASURES.get(name) or (CHECKS[name], OURS)
    results = defaultdict(list)
    for _ in range(1 if name in CHECKS else runs):
        for kind in OURS if ours_only else kinds:
            for label, value in measure(lab, kind).items():
                results[kind.name, label].append(value)
    print(f"\n{name}", flush=True)
    for (stack, label), values in results.items():
        spread = f"({figure(min(values))} to {figure(max(values))})"
        print(
            f"  {stack:<24}{label:<30}{figure(statistics.median(values)):>9}  {spread}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser("bench/run", description=__doc__)
    about = f"by default, all of {', '.join(MEASURES)}; also {', '.join(CHECKS)}"
    parser.add_argument("measures", nargs="*", help=about)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--ours", action="store_true", help="leave the peers out")
    parser.add_argument("--scale", type=float, default=1, help="a share of the full work")
    options = parser.parse_args()
    if unknown := set(options.measures) - {*MEASURES, *CHECKS}:
        parser.error(f"no such measure: {', '.join(unknown)}")
    with Lab(options.scale) as lab:
        for name in options.measures or MEASURES:
            report(lab, name, options.runs, options.ours)


if __name__ == "__main__":
    main()
