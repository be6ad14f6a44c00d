"""The server: loopback only, for its own page only, and with no file within a request's reach."""

from __future__ import annotations

import json
import logging
import socket
from collections.abc import Generator, Iterator
from contextlib import closing
from threading import BoundedSemaphore

from flask import Flask, Response, abort, jsonify, request
from pydantic import ValidationError
from werkzeug.serving import BaseWSGIServer, make_server

from pipesim.errors import InputError, reason_of
from pipesim.files import MAX_TEXT_BYTES, sealed
from pipesim.formats.exports import LAUNCH_FORMATS
from pipesim.search.space import SEARCHED_KEYS
from pipesim.ui import answers, errands, fields
from pipesim.ui.page import render
from pipesim.ui.requests import Request
from pipesim.ui.start import Start

LOOPBACK = "127.0.0.1"
MOST_ERRANDS = 6
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def listen(start: Start, port: int) -> BaseWSGIServer:
    """A server that is bound but does not serve yet. Port 0 takes any that is free."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # no line for each request
    try:  # bound here, since werkzeug would print its own advice and exit
        with socket.create_server((LOOPBACK, port)) as bound:
            app = build_app(start, bound.getsockname()[1])
            return make_server(LOOPBACK, port, app, threaded=True, fd=bound.fileno())
    except OSError as error:
        cause = reason_of(error).partition(" (")[0]
        problem = f"cannot listen on {port} ({cause}); choose another, or leave it out"
        raise InputError(problem, key="--port") from None


def build_app(start: Start, port: int) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_TEXT_BYTES
    hosts = {f"{name}:{port}".removesuffix(":80") for name in (LOOPBACK, "localhost")}
    places = BoundedSemaphore(MOST_ERRANDS)

    @app.before_request
    def refuse_strangers() -> None:
        """Another site's page can reach loopback, under its own origin or a rebound name."""
        host = request.headers.get("Host")
        is_reading = request.method in ("GET", "HEAD") and request.origin is None
        if host not in hosts or not (is_reading or request.origin == f"http://{host}"):
            abort(403, f"pipesim answers only its own page, at http://{LOOPBACK}:{port}/")

    @app.after_request
    def confine(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def page() -> str:
        return render(
            "ui.html",
            fields=fields.fields(),
            first={field.key: field for field in fields.fields() if field.key in fields.FIRST},
            titles=fields.FIRST,
            searched=SEARCHED_KEYS,
            formats=LAUNCH_FORMATS,
            most_bytes=MAX_TEXT_BYTES,
        )

    @app.get("/ui.js")
    def script() -> Response:
        return Response(render("ui.js"), mimetype="text/javascript")

    @app.post("/step")
    def step() -> Response:
        with sealed():
            return jsonify(answers.step(_request(), start))

    @app.post("/launch")
    def launch() -> Response:
        with sealed():
            return jsonify(answers.launch(_request()))

    @app.post(f"/<any({','.join(errands.ERRANDS)}):name>")
    def errand(name: str) -> Response:
        asked = _request()
        if not places.acquire(blocking=False):
            abort(429)
        response = Response(_lines(errands.run(name, asked)), mimetype="application/jsonl")
        response.call_on_close(places.release)
        return response

    return app


def _request() -> Request:
    try:
        return Request.model_validate_json(request.get_data())
    except ValidationError:
        abort(400)


def _lines(messages: Generator[errands.Message, None, None]) -> Iterator[str]:
    with closing(messages):
        yield from (json.dumps(message) + "\n" for message in messages)
