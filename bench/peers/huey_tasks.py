"""huey on SQLite. As a script: fill FILE."""

import sys

import push
from huey import SqliteHuey

huey = SqliteHuey(filename="huey.db", fsync=push.SETTINGS["sync"], results=False, timeout=30)


@huey.task(retries=7, retry_delay=60)
def enqueue(app: str, event: str) -> None:
    push.post(app, event)


if __name__ == "__main__":
    import huey_tasks  # tasks are named after their module

    for job in push.jobs(sys.argv[2]):
        huey_tasks.enqueue(*job)
