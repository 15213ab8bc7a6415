"""How much a second: draining, intake, end to end, and ingest."""

import functools
import time

import load
import work
from edges import Nginx
from lab import Lab, peak_megabytes, wait_until
from stacks import CARLOS, Ours, Stack

APPS = work.app_names(32)


def drain(lab: Lab, kind: type[Stack], apps: int = 32, rows: int = 0, **answers) -> dict:
    names, rows = work.app_names(apps), lab.sized(rows or kind.rows)
    with Nginx(lab, **answers) as edge, kind(lab, edge.port) as stack:
        stack.register(names[:rows])
        stack.fill(work.write_events(stack.folder / "events", names, rows))
        stack.send()
        return {"POSTs/s": edge.rate(rows)} | memory(stack)


def memory(stack: Stack) -> dict:
    return {"daemon peak MB": peak_megabytes(stack.daemon.pid)} if isinstance(stack, Ours) else {}


@functools.cache
def _signed_requests(lab: Lab) -> list[bytes]:
    return [lab.sns.request(event) for _, event in work.events(APPS, lab.sized(30_000))]


def intake(lab: Lab, kind: type[Stack]) -> dict:
    requests = _signed_requests(lab)
    with Nginx(lab) as edge, kind(lab, edge.port) as stack:
        stack.register(APPS)
        stack.serve(sending=False)
        load.call(stack.port, requests[:32])
        exchanges = load.call(stack.port, requests[32:], stop=load.for_seconds(5))
        return {"events/s": load.rate_of(exchanges)} | memory(stack)


def _offer(lab: Lab, kind: type[Stack], rate: float | None) -> tuple[float, int, dict]:
    """Five seconds at a rate: the rate taken in, and the backlog at the end."""
    requests = _signed_requests(lab)
    with Nginx(lab) as edge, kind(lab, edge.port) as stack:
        stack.register(APPS)
        stack.serve(sending=True)
        load.call(stack.port, requests[:32])
        wait_until(lambda: edge.count() >= 32, "the workers")
        exchanges = load.call(stack.port, requests[32:], rate=rate, stop=load.for_seconds(5))
        ended = time.time()
        time.sleep(0.2)
        backlog = len(exchanges) + 32 - sum(at <= ended for at in edge.times())
        return load.rate_of(exchanges), backlog, memory(stack)


def end_to_end(lab: Lab, kind: type[Stack]) -> dict:
    """Flood the door; then lower the rate until the backlog is under a tenth of a second's work."""
    rate, backlog, extra = _offer(lab, kind, None)
    figures = {"flood: events/s in": rate, "flood: backlog after 5 s": backlog}
    while backlog > rate / 10:
        rate, backlog, _ = _offer(lab, kind, rate * 0.93)
    return {"events/s, queue not growing": rate} | figures | extra


def batch_flood(lab: Lab, kind: type[Ours]) -> dict:
    """Four callers with a token bring 200 events a request, faster than they can be sent."""
    with Nginx(lab) as edge, kind(lab, edge.port) as stack:
        stack.register(APPS)
        with stack.console() as console:
            head = f"Authorization: Bearer {console.create_token('intake')}"
        batches = ("\n".join(e for _, e in work.events(APPS, 200)) for _ in range(lab.sized(250)))
        requests = [work.intake_request(batch, head) for batch in batches]
        stack.send()
        exchanges = load.call(stack.port, requests, callers=4)
        sent, rate = edge.count(), load.rate_of(exchanges)
        return {"events/s in": 200 * rate, "POSTs/s": sent * rate / len(exchanges)} | memory(stack)


def ingest(lab: Lab, kind: type[Stack]) -> dict:
    rows = lab.sized(1_000_000 if kind is Ours else 3_000)
    with kind(lab, 1) as stack:
        stack.register(APPS)
        events = work.write_events(stack.folder / "events", APPS, rows)
        began = time.monotonic()
        if not isinstance(stack, Ours):
            stack.fill(events, sync=True)
            return {"events/s": rows / (time.monotonic() - began)}
        child, peak = stack.spawn(*CARLOS, "ingest", events, env=stack.env), 0.0
        while child.poll() is None:
            peak = peak_megabytes(child.pid) or peak
            time.sleep(0.02)
        if child.returncode:
            raise SystemExit("ingest failed")
        rate, size = rows / (time.monotonic() - began), stack.db.stat().st_size
        return {"events/s": rate, "peak MB": peak, "bytes on disk an event": size / rows}
