"""Celery on Redis. As a script: fill FILE."""

import sys

import push
from celery import Celery

app = Celery(broker=f"redis://127.0.0.1:{push.SETTINGS['redis']}")
app.conf.update(task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=64)


@app.task(name="post", autoretry_for=(OSError,), max_retries=7, default_retry_delay=60)
def post(name: str, event: str) -> None:
    push.post(name, event)


enqueue = post.delay

if __name__ == "__main__":
    for job in push.jobs(sys.argv[2]):
        enqueue(*job)
