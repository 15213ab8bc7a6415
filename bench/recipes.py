"""Runs the docs' shell recipes exactly as they are written."""

import logging
import os
import re
import shutil
import subprocess
import time

import botocore.session
from faults import suite, world
from lab import Lab, Scope


def litestream(lab: Lab, _: type) -> dict:
    """Replicate under load, lose the database with a queue in it, restore, and go on."""
    with world() as w, Scope() as scope:
        w.edge.answers["shop"], key = suite.http_answer(503), w.status().key
        token = w.console.create_token("intake")
        env = {"CARLOS_DB": str(w.db), "REPLICA": f"file://{w.folder}/replica"}
        daemon, events = w.daemon(), []
        replicator = scope.spawn(
            "sh", "-c", "exec " + suite.examples("replicate")[0].split("\n")[1], env=env
        )
        done = time.monotonic() + 10
        while time.monotonic() < done:
            events += (batch := suite.many(10))
            assert daemon.door.intake(batch, token).status == 200
        time.sleep(3)
        for process in daemon, replicator:
            process.kill()
            process.wait()
        for path in w.folder.glob("*carlos.db*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        subprocess.run(*suite.examples("restore"), shell=True, env=os.environ | env, check=True)
        w.edge.answers.clear()
        w.edge.posts.clear()
        w.daemon()
        console = w.open()
        suite.until(lambda: console.push_status(*suite.APP).delivered == len(events), 180)
        suite.check_elsewhere(w.edge.posts[-1], key)
        arrived = {post.event["message_id"] for post in w.edge.posts}
        return {"acknowledged": len(events), "arrived after the restore": len(arrived)}


# The AWS CLI ignores AWS_ENDPOINT_URL for SQS, so each call is given the option. For the two calls
# that moto lacks, the CLI checks the arguments against its model, and stops.
_PRELUDE = """set -eu
aws() {
    case $2 in create-configuration-set-event-destination | put-email-identity-*)
        set -- "$@" --generate-cli-skeleton output ;;
    esac
    command aws --endpoint-url "$AWS_ENDPOINT_URL" "$@"
}
aws ses verify-domain-identity --domain "$MAIL_DOMAIN"
for type in Bounce Complaint Delivery; do aws ses set-identity-notification-topic \\
    --identity "$MAIL_DOMAIN" --notification-type $type --sns-topic earlier; done
"""


def aws(lab: Lab, _: type) -> dict:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    script = "".join(suite.examples("aws"))
    model = botocore.session.get_session().get_service_model("sesv2")
    types = re.findall(r'"(\w+)"', re.search(r"MatchingEventTypes.*\[(.*)\]", script)[1])
    assert set(types) <= set(model.shape_for("EventType").enum)
    with world() as w:
        env = os.environ | suite.start_moto(w) | {"MAIL_DOMAIN": "mail.example.com"}
        env["INTAKE_URL"] = f"https://127.0.0.1:{w.edge.server_port}/intake/ses"
        subprocess.run(
            ["bash", "-c", _PRELUDE + script], env=env, check=True, stdout=subprocess.DEVNULL
        )
    return {"commands that passed": len(re.findall(r"\baws [a-z]", script))}
