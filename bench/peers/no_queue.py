"""The limit: 8 threads POST a file's events from memory, with kept-alive http.client."""

import http.client
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import push

CONTEXT = ssl.create_default_context()


def post_all(jobs: list[tuple[str, str]]) -> None:
    connections: dict[str, http.client.HTTPSConnection] = {}
    for job in jobs:
        host, body, headers = push.signed(*job)
        if host not in connections:
            if len(connections) >= 32:
                connections.pop(next(iter(connections))).close()
            port = push.SETTINGS["edge"]
            connections[host] = http.client.HTTPSConnection(host, port, timeout=10, context=CONTEXT)
        connections[host].request("POST", "/mail/events", body, headers)
        connections[host].getresponse().read()


everything = list(push.jobs(sys.argv[1]))
with ThreadPoolExecutor(8) as pool:
    list(pool.map(post_all, (everything[n::8] for n in range(8))))
