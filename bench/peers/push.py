"""What the Python peers share: the settings, the signed POST, and reading a file of events."""

import base64
import functools
import json
import os
import socket
import time

import nacl.signing
import requests

SETTINGS = json.loads(os.environ["BENCH"])
KEY = nacl.signing.SigningKey(bytes(32))

# Every app's host is the edge, on loopback.
_getaddrinfo = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest, **named: _getaddrinfo("127.0.0.1", *rest, **named)


def app_of(event: str) -> str:
    return json.loads(event)["mail"]["tags"]["ses:caller-identity"][0]


def jobs(path: str):
    with open(path) as file:
        for line in file:
            yield app_of(line), line.rstrip()


def signed(app: str, event: str) -> tuple[str, bytes, dict[str, str]]:
    """The host, body and headers of a POST."""
    host, now = f"{app}.acme.apps.example", int(time.time())
    body = f'{{"account":"acme","app":"{app}","host":"{host}","ses":{event}}}'.encode()
    signature = base64.b64encode(KEY.sign(b"carlos-mail-event\n%d\n%b" % (now, body)).signature)
    header = f"t={now},ed25519={signature.decode()}"
    return host, body, {"Content-Type": "application/json", "Carlos-Signature": header}


@functools.cache
def _session() -> requests.Session:
    session = requests.Session()
    session.trust_env, session.verify = False, SETTINGS["ca"]
    session.mount("https://", requests.adapters.HTTPAdapter(pool_connections=128))
    return session


def post(app: str, event: str) -> None:
    host, body, headers = signed(app, event)
    url = f"https://{host}:{SETTINGS['edge']}/mail/events"
    answer = _session().post(url, body, headers=headers, timeout=10, allow_redirects=False)
    answer.raise_for_status()
