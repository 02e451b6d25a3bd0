"""The study's web application. Only practice answers are ever told to the browser, and only once given."""

import math
import sqlite3
from typing import Any

import flask
import pydantic

from lapgan_fast.study.store import DURATIONS_MS, PRACTICE_TRIALS, REAL, Store

# Besides its image, a trial takes the cross, an answer and two requests.
_SECONDS_AROUND_AN_IMAGE = 1.7


class _Enrolment(pydantic.BaseModel, strict=True, str_strip_whitespace=True):
    name: str = pydantic.Field(min_length=1, max_length=100)


class _Showing(pydantic.BaseModel, strict=True):
    showing: str = pydantic.Field(min_length=1, max_length=100)


class _Answer(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    real: bool
    shown_ms: float = pydantic.Field(gt=0)
    response_ms: float = pydantic.Field(ge=0)
    hidden: bool = False


def application(store: Store, trials: int) -> flask.Flask:
    app, trials = flask.Flask(__name__), min(trials, store.most_trials())
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=4096)

    def planned(token: str) -> list[sqlite3.Row]:
        return store.trials(token) or flask.abort(404)

    def reached(token: str, number: int) -> sqlite3.Row:
        rows = planned(token)
        return (
            rows[number]
            if number < len(rows) and all(row["judged_real"] is not None for row in rows[:number])
            else flask.abort(404)
        )

    def state(token: str) -> dict[str, Any]:
        rows = planned(token)
        waiting = next((row for row in rows if row["judged_real"] is None), None)
        trial = None if waiting is None else {key: waiting[key] for key in ("number", "practice", "planned_ms")}
        counts = {"total": len(rows), "practice_trials": sum(row["practice"] for row in rows)}
        return {"trial": trial, "name": rows[0]["name"], **counts}

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/about")
    def about() -> dict[str, int]:
        seconds = (trials + PRACTICE_TRIALS) * (sum(DURATIONS_MS) / len(DURATIONS_MS) / 1000 + _SECONDS_AROUND_AN_IMAGE)
        return {"trials": trials, "practice_trials": PRACTICE_TRIALS, "minutes": math.ceil(seconds / 60)}

    @app.post("/participants")
    def enrol() -> dict[str, Any]:
        return {"token": store.enrol(_Enrolment.model_validate(flask.request.json).name, trials)}

    app.get("/participants/<token>")(state)

    @app.get("/participants/<token>/<int:number>.png")
    def image(token: str, number: int) -> flask.Response:
        return flask.Response(store.png(reached(token, number)["image"]), mimetype="image/png")

    @app.post("/participants/<token>/<int:number>/showings")
    def note_showing(token: str, number: int) -> dict[str, Any]:
        store.note_showing(reached(token, number), _Showing.model_validate(flask.request.json).showing)
        return {}

    @app.post("/participants/<token>/<int:number>")
    def answer(token: str, number: int) -> dict[str, Any]:
        trial, given = reached(token, number), _Answer.model_validate(flask.request.json)
        store.answer(trial, given.real, given.shown_ms, given.response_ms, given.hidden)
        return state(token) | ({"was_real": trial["source"] == REAL} if trial["practice"] else {})

    @app.errorhandler(pydantic.ValidationError)
    def refuse(error: pydantic.ValidationError) -> tuple[dict[str, str], int]:
        return {"error": error.errors()[0]["msg"]}, 400

    @app.after_request
    def restrict(response: flask.Response) -> flask.Response:
        response.headers.update({"Cache-Control": "no-store", "Content-Security-Policy": "default-src 'self'"})
        return response

    return app
