"""An app with named limits, for an operator to work on."""

import os

import flask

from sluicegate.flask import Gate
from sluicegate.keys import everyone, header

wsgi = flask.Flask(__name__)
max_memory = int(os.environ.get("MAX_MEMORY", 0)) or None
gate = Gate(
    wsgi, name=os.environ.get("GATE"), config=os.environ.get("POLICY"), max_memory=max_memory
)


@wsgi.get("/")
@gate.limit("20/hour", name="api", key=header("X-Key"))
@gate.limit("1000/hour", name="global", key=everyone)
def limited():
    return "ok"


wsgi.get("/worker", endpoint="worker")(lambda: str(os.getpid()))
wsgi.get("/metrics")(gate.metrics)
