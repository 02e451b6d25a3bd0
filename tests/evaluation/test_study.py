import csv
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lapgan_fast as lf
from lapgan_fast.data.arrays import Hints
from lapgan_fast.study import results, stimuli
from lapgan_fast.study.store import PRACTICE_TRIALS, Store

pytest.importorskip("flask")

from lapgan_fast.study.server import application

ANSWER = {"real": True, "shown_ms": 100.0, "response_ms": 400.0}


@pytest.fixture
def app(trained, tmp_path):
    return application(stimuli.prepare(tmp_path, [trained], None, Hints()), trials=6)


def enrol(client, name="A"):
    return "/participants/" + client.post("/participants", json={"name": name}).json["token"]


def test_nothing_sent_gives_the_answer_away(app):
    client, seen = app.test_client(), set()
    base = enrol(client)
    assert client.get(f"{base}/1.png").status_code == client.post(f"{base}/1", json=ANSWER).status_code == 404
    for number in range(PRACTICE_TRIALS + 6):
        image = client.get(f"{base}/{number}.png")
        seen.add((len(image.data), image.data[:33], tuple(image.headers)))
        reply = client.post(f"{base}/{number}", json=ANSWER)
        assert ("real" in reply.text) == (number < PRACTICE_TRIALS) and "run" not in reply.text
    assert len(seen) == 1 and reply.json["trial"] is None
    assert client.post(f"{base}/0", json=ANSWER | {"shown_ms": -1}).status_code == 400
    assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 400


def test_answers_from_several_people_count_once_and_names_stay_text(app, cli, tmp_path):
    names = ["=1+1", "<script>alert(1)</script>", 'Zoë, "Z"', "=1+1"]

    def take_part(name):
        client = app.test_client()
        base = enrol(client, name)
        for number in range(PRACTICE_TRIALS + 6):
            for answer in (ANSWER, ANSWER | {"real": False}):
                assert client.post(f"{base}/{number}", json=answer).status_code == 200

    list(ThreadPoolExecutor(4).map(take_part, names))
    assert "24 answers" in cli("study-report", tmp_path)
    rows = list(csv.DictReader((tmp_path / "answers.csv").open(encoding="utf-8-sig")))
    assert {row["name"] for row in rows} == {"'=1+1", *names[1:3]} and {row["judged_real"] for row in rows} == {"1"}
    assert "<script>" not in (tmp_path / "report.html").read_text()


def test_a_study_refuses_other_weights(app, shapes_file, tmp_path):
    lf.train(shapes_file, tmp_path / "other", steps=1, generator_width=2, discriminator_width=2)
    with pytest.raises(ValueError, match="other weights"):
        stimuli.prepare(tmp_path, [tmp_path / "other"], None, Hints())


def test_shares_are_means_over_participants_at_the_time_really_shown():
    answers = [(1, 1)] * 8 + [(2, 0), (2, 1), (3, 0)]
    (point,) = results.points(
        [{"participant": p, "judged_real": j, "source": "real", "shown_ms": 116.7} for p, j in answers]
    )
    assert (point.duration_ms, point.share, point.participants, point.answers) == (100, 0.5, 3, 11)
    assert point.low < 0.2 and point.high > 0.8


def test_in_a_browser_through_a_reload_and_a_killed_server(trained, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    servers = []

    def serve(port):
        command = [
            sys.executable,
            "-m",
            "lapgan_fast",
            "study",
            trained,
            "--out",
            tmp_path,
            "--trials",
            "3",
            "--port",
            port,
        ]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return re.search(r"127.0.0.1:(\d+)", servers[-1].stdout.readline())[1]

    try:
        port = serve("0")
        with playwright.sync_playwright() as driver:
            page = driver.chromium.launch(executable_path=chromium).new_page()
            page.goto(f"http://127.0.0.1:{port}/")
            page.fill("#name", "Zoë")
            page.screenshot(path=tmp_path / "welcome.png")
            page.click("text=Start")
            for number in range(PRACTICE_TRIALS + 3):
                if number == PRACTICE_TRIALS:
                    page.reload()
                page.wait_for_selector("#real:enabled", timeout=90_000)
                if number == PRACTICE_TRIALS + 1:
                    page.screenshot(path=tmp_path / "mask.png")
                    servers[0].kill()
                    servers[0].wait()
                page.keyboard.press("g") if number % 2 else page.click("#real")
                if number == PRACTICE_TRIALS + 1:
                    serve(port)
                if number < PRACTICE_TRIALS:
                    page.wait_for_selector("text=That image was")
            page.wait_for_selector("text=Thank you")
    finally:
        for server in servers:
            server.kill()
    answers = Store(tmp_path).answers()
    assert [answer["judged_real"] for answer in answers] == [1, 0, 1]
    assert all(answer["shown_ms"] > answer["planned_ms"] / 2 for answer in answers)
