"""The study's web application, which static/study.js talks to.

The browser never learns where a scored image came from. It learns that of a practice image only after the answer.
"""

import math
import sqlite3
import statistics
from typing import Any

import flask
import pydantic

from lapgan_fast.study.schedule import DURATIONS_MS, PRACTICE_TRIALS, REAL
from lapgan_fast.study.store import Store

# This estimates what a trial takes besides its image: the fixation cross, the answer and two requests.
_OVERHEAD_SECONDS_PER_TRIAL = 1.7
# Every real request is far smaller than these limits, which keep a faulty one from filling the study's file.
_MAX_TEXT_LENGTH = 100
_MAX_REQUEST_BYTES = 4096


class _Enrolment(pydantic.BaseModel, strict=True, str_strip_whitespace=True):
    name: str = pydantic.Field(min_length=1, max_length=_MAX_TEXT_LENGTH)


class _Showing(pydantic.BaseModel, strict=True):
    showing: str = pydantic.Field(min_length=1, max_length=_MAX_TEXT_LENGTH)


class _Answer(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    real: bool
    shown_ms: float = pydantic.Field(gt=0)
    response_ms: float = pydantic.Field(ge=0)
    hidden: bool = False


def application(store: Store, trials: int) -> flask.Flask:
    """Return the application that gives each new participant `trials` scored trials, or as many as the images allow."""
    trials = min(trials, store.most_trials())
    app = flask.Flask(__name__)
    # Refusing other host names keeps a web site from reaching this server by pointing its own name at 127.0.0.1.
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=_MAX_REQUEST_BYTES)

    def trials_of(token: str) -> list[sqlite3.Row]:
        rows = store.trials(token)
        if not rows:
            flask.abort(404)
        return rows

    def reached_trial(token: str, number: int) -> sqlite3.Row:
        """Return a trial only if all before it are answered, so that nobody can look ahead."""
        rows = trials_of(token)
        if number >= len(rows) or any(row["judged_real"] is None for row in rows[:number]):
            flask.abort(404)
        return rows[number]

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/about")
    def about() -> dict[str, int]:
        seconds_per_trial = statistics.fmean(DURATIONS_MS) / 1000 + _OVERHEAD_SECONDS_PER_TRIAL
        minutes = math.ceil((trials + PRACTICE_TRIALS) * seconds_per_trial / 60)
        return {"trials": trials, "practice_trials": PRACTICE_TRIALS, "minutes": minutes}

    @app.post("/participants")
    def enrol() -> dict[str, Any]:
        enrolment = _Enrolment.model_validate(flask.request.json)
        return {"token": store.enrol(enrolment.name, trials)}

    @app.get("/participants/<token>")
    def progress(token: str) -> dict[str, Any]:
        """Describe where a participant is. `trial` is the first unanswered one, or None when they have finished."""
        rows = trials_of(token)
        unanswered = [row for row in rows if row["judged_real"] is None]
        trial = {key: unanswered[0][key] for key in ("number", "practice", "planned_ms")} if unanswered else None
        practice_trials = sum(row["practice"] for row in rows)
        return {"trial": trial, "name": rows[0]["name"], "total": len(rows), "practice_trials": practice_trials}

    @app.get("/participants/<token>/<int:number>.png")
    def image(token: str, number: int) -> flask.Response:
        trial = reached_trial(token, number)
        return flask.Response(store.png(trial["image"]), mimetype="image/png")

    @app.post("/participants/<token>/<int:number>/showings")
    def note_showing(token: str, number: int) -> dict[str, Any]:
        trial = reached_trial(token, number)
        store.note_showing(trial, _Showing.model_validate(flask.request.json).showing)
        return {}

    @app.post("/participants/<token>/<int:number>")
    def answer(token: str, number: int) -> dict[str, Any]:
        trial = reached_trial(token, number)
        given = _Answer.model_validate(flask.request.json)
        store.answer(trial, given.real, given.shown_ms, given.response_ms, given.hidden)
        reply = progress(token)
        if trial["practice"]:
            reply["was_real"] = trial["source"] == REAL
        return reply

    @app.errorhandler(pydantic.ValidationError)
    def refuse(error: pydantic.ValidationError) -> tuple[dict[str, str], int]:
        return {"error": error.errors()[0]["msg"]}, 400

    @app.after_request
    def forbid_caching_and_other_origins(response: flask.Response) -> flask.Response:
        response.headers.update({"Cache-Control": "no-store", "Content-Security-Policy": "default-src 'self'"})
        return response

    return app
