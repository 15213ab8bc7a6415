"""The work that every stack is given: 2 KB SES events, bare or in signed SNS envelopes."""

import base64
import itertools
import json
import random
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

DOMAIN = "apps.example"
ACCOUNT = "acme"
SNS_HOST = "sns.eu-west-1.amazonaws.com"
TOPIC = "arn:aws:sns:eu-west-1:123456789012:ses-events"
CERTIFICATE_PATH = f"/SimpleNotificationService-{'0' * 32}.pem"
EVENT_BYTES = 2048

_serial = itertools.count()


def app_names(count: int, prefix: str = "app") -> list[str]:
    return [f"{prefix}{n}" for n in range(count)]


def event(app: str) -> str:
    """A new event for the app whose identity is its own name. One in ten is a bounce."""
    serial, now = next(_serial), time.time()
    stamp = datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
    message_id = f"0102{int(now * 1000):012x}-{random.getrandbits(128):036x}-{serial % 10**6:06d}"
    address = f"user{random.randrange(10**6)}@example.com"
    headers = {"From": f"{app}@example.com", "To": address, "Subject": "Your booking"}
    headers |= {"MIME-Version": "1.0", "Content-Type": "text/html; charset=UTF-8", "X-Pad": "PAD"}
    mail = {
        "timestamp": stamp,
        "source": headers["From"],
        "sourceArn": "arn:aws:ses:eu-west-1:123456789012:identity/example.com",
        "sendingAccountId": "123456789012",
        "messageId": message_id,
        "destination": [address],
        "headersTruncated": False,
        "headers": [{"name": name, "value": value} for name, value in headers.items()],
        "commonHeaders": {"from": [headers["From"]], "to": [address], "messageId": message_id},
        "tags": {
            "ses:configuration-set": ["all"],
            "ses:caller-identity": [app],
            "n": [f"{serial}"],
        },
    }
    if serial % 10:
        kind, detail = "Delivery", {"recipients": [address], "smtpResponse": "250 2.0.0 OK"}
    else:
        recipients = [{"emailAddress": address, "diagnosticCode": "smtp; 550 5.1.1 user unknown"}]
        kind, detail = "Bounce", {"bounceType": "Permanent", "bouncedRecipients": recipients}
    whole = {"eventType": kind, "mail": mail, kind.lower(): detail | {"timestamp": stamp}}
    text = json.dumps(whole, separators=(",", ":"))
    room = EVENT_BYTES - len(text) + len("PAD")
    return text.replace("PAD", random.randbytes(room).hex()[:room])


def events(apps: Sequence[str], count: int) -> Iterator[tuple[str, str]]:
    return ((app, event(app)) for app in itertools.islice(itertools.cycle(apps), count))


def write_events(path: Path, apps: Sequence[str], count: int) -> Path:
    with path.open("w") as file:
        file.writelines(text + "\n" for _, text in events(apps, count))
    return path


class Sns:
    """Signs as SNS does."""

    def __init__(self) -> None:
        self._key = rsa.generate_private_key(65537, 2048)
        name, now = x509.Name.from_rfc4514_string("CN=sns"), datetime.now(UTC)
        builder = x509.CertificateBuilder(
            name, name, self._key.public_key(), 1, now, now + timedelta(days=1)
        )
        self.pem = builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    def request(self, message: str) -> bytes:
        """A whole HTTP request that brings `message` to a door."""
        fields = {"Message": message, "MessageId": f"{random.getrandbits(128):032x}"}
        fields |= {"Timestamp": "2027-01-01T00:00:00.000Z", "TopicArn": TOPIC}
        fields["Type"] = "Notification"
        text = "".join(f"{name}\n{value}\n" for name, value in fields.items()).encode()
        signature = self._key.sign(text, padding.PKCS1v15(), hashes.SHA256())
        fields |= {"SignatureVersion": "2", "Signature": base64.b64encode(signature).decode()}
        body = json.dumps(fields | {"SigningCertURL": f"https://{SNS_HOST}{CERTIFICATE_PATH}"})
        head = "x-amz-sns-message-type: Notification", f"x-amz-sns-topic-arn: {TOPIC}"
        return intake_request(body, *head, "Content-Type: text/plain; charset=UTF-8")


def intake_request(body: str, *headers: str) -> bytes:
    head = ["POST /intake/ses HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}"]
    return "\r\n".join([*head, *headers, "", body]).encode()
