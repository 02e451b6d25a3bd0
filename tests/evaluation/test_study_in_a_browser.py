"""The study as participants meet it, in Chromium against the real command."""

import csv
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from lapgan_fast.study.schedule import PRACTICE_TRIALS
from lapgan_fast.study.store import Store

pytest.importorskip("flask")
playwright = pytest.importorskip("playwright.sync_api")

SMALL_SCREENS = [(375, 553), (844, 340)]
# Notes when an image and the mask are drawn. A headless browser never hides a tab, so `hide` does what one would.
WATCHER = """
window.drawn = [];
const context = CanvasRenderingContext2D.prototype, { drawImage, fillRect } = context;
context.drawImage = function (...given) { drawn.push(["image", performance.now()]); drawImage.apply(this, given); };
context.fillRect = function (...given) {
  if (this.fillStyle === "#808080") drawn.push(["mask", performance.now()]);
  fillRect.apply(this, given);
};
let hidden = false;
const request = requestAnimationFrame, waiting = [];
Object.defineProperty(document, "hidden", { get: () => hidden });
window.requestAnimationFrame = (call) => request((time) => hidden ? waiting.push(call) : call(time));
window.hide = (value) => {
  hidden = value;
  document.dispatchEvent(new Event("visibilitychange"));
  waiting.splice(0).forEach(requestAnimationFrame);
};
"""


class Study:
    def __init__(self, run, folder):
        self.run, self.folder, self.port, self.processes = run, folder, "0", []

    def serve(self):
        command = [sys.executable, "-m", "lapgan_fast", "study", self.run, "--out", self.folder, "--trials", "2000"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen([*command, "--port", self.port], **pipes))
        self.port = re.search(r"127.0.0.1:(\d+)", self.processes[-1].stdout.readline())[1]
        return f"http://127.0.0.1:{self.port}/"

    def shorten(self, durations):
        """The trials after the one that the page has fetched: the last practice, then these."""
        with closing(sqlite3.connect(Store(self.folder).path)) as database, database:
            database.execute("UPDATE trials SET judged_real = 1 WHERE number BETWEEN 1 AND ?", [PRACTICE_TRIALS - 1])
            database.execute("DELETE FROM trials WHERE number >= ?", [PRACTICE_TRIALS + len(durations)])
            for number, duration in enumerate(durations, PRACTICE_TRIALS):
                database.execute("UPDATE trials SET planned_ms = ? WHERE number = ?", [duration, number])


@pytest.fixture
def study(trained, tmp_path):
    yield (study := Study(trained, tmp_path))
    for process in study.processes:
        process.kill()
        process.communicate()


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        page.add_init_script(WATCHER)
        page.set_default_timeout(60_000)
        yield page


def assert_in_view(page, *selectors):
    for width, height in SMALL_SCREENS:
        page.set_viewport_size({"width": width, "height": height})
        for box in (page.locator(selector).bounding_box() for selector in selectors):
            assert 0 <= box["x"] <= width - box["width"] and 0 <= box["y"] <= height - box["height"]


def wait_for_the_image(page):
    while page.evaluate("drawn.at(-1)?.[0]") != "image":
        page.wait_for_timeout(10)


def answer(page):
    """Returns for how long the page saw the image drawn."""
    page.wait_for_selector("#real:enabled")
    (_, shown), (_, masked) = page.evaluate("drawn.slice(-2)")
    page.keyboard.press("g")
    return masked - shown


def ready(page, place):
    """The page waits, and shows nothing until it is told to."""
    page.wait_for_selector(f"text=Ready, Zoë? Next: image {place}")
    before = page.evaluate("drawn.length")
    page.wait_for_timeout(600)
    assert page.evaluate("drawn.length") == before
    page.click("text=Continue")


def test_a_participant_who_meets_every_mishap(study, page):
    page.goto("about:blank")
    page.goto(address := study.serve())
    page.wait_for_selector("text=This takes about 1 minute: 4 practice images")
    page.fill("#name", "Zoë")
    page.click("text=Start")
    page.wait_for_selector("#real:enabled")
    study.shorten(planned := [100, 700, 100, 2000, 400, 50, 200])
    page.click("#real")
    page.wait_for_selector("text=That image was")
    assert_in_view(page, "#stage", "#real", "#generated", "#message")
    seen = {0: answer(page), 1: answer(page)}

    page.wait_for_selector("#real:enabled")
    page.go_back()
    page.goto(address)
    ready(page, "3 of 7")
    answer(page)

    page.wait_for_selector("text=Image 4 of 7")
    wait_for_the_image(page)
    page.evaluate("hide(true)")
    assert page.evaluate("drawn.at(-1)[0]") == "mask"
    page.evaluate("hide(false)")
    answer(page)

    page.wait_for_selector("text=Image 5 of 7")
    page.evaluate("hide(true), hide(false)")  # during the cross, which spoils nothing
    ready(page, "5 of 7")
    page.wait_for_selector("#real:enabled")
    study.processes[-1].send_signal(signal.SIGSTOP)
    seen[4] = answer(page)
    page.wait_for_selector("text=Waiting for the server")
    study.processes[-1].kill()
    study.processes[-1].wait()
    study.serve()
    ready(page, "6 of 7")
    seen[5], seen[6] = answer(page), answer(page)

    page.click("text=Start the next participant")
    page.wait_for_selector("#name")
    page.reload()
    page.wait_for_selector("#name")
    study.processes[-1].terminate()
    output, notes = study.processes[-1].communicate(timeout=60)
    assert "from 7 answers" in output and "gets 20 trials, not 2,000" in notes

    rows = list(csv.DictReader((study.folder / "answers.csv").open(encoding="utf-8-sig")))
    assert {(row["participant"], row["finished"]) for row in rows} == {("1", "1")}
    assert [row["flag"] for row in rows[2:4]] == ["shown more than once", "tab hidden"]
    # A busy machine may stall the page. Then the record must say so, and it must never cut a time short.
    for number, duration in seen.items():
        shown, flag = float(rows[number]["shown_ms"]), rows[number]["flag"]
        assert shown > planned[number] - 40 and flag == ("mistimed" if shown > 1.25 * planned[number] + 35 else "")
        assert duration > 0
    assert min(abs(float(rows[number]["shown_ms"]) - duration) for number, duration in seen.items()) < 20
    assert min(abs(duration - planned[number]) for number, duration in seen.items()) < 20

    page.goto((study.folder / "report.html").as_uri())
    page.set_viewport_size({"width": 375, "height": 553})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
