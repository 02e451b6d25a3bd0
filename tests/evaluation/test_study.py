import csv
import io
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import lapgan_fast as lf
from lapgan_fast.data.arrays import Hints
from lapgan_fast.study import results, shares, stimuli
from lapgan_fast.study.schedule import PRACTICE_TRIALS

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


def answered(participant, judged_real, **fields):
    usual = {"source": "real", "planned_ms": 100, "shown_ms": 116.7, "showings": 1, "hidden": 0}
    return usual | {"participant": participant, "judged_real": judged_real} | fields


def test_shares_are_means_over_participants_at_the_time_really_shown():
    answers = [answered(*pair) for pair in [(1, 1)] * 8 + [(2, 0), (2, 1), (3, 0)]]
    ((cell, share),) = shares.by_source_and_duration(answers).items()
    assert (cell, share.share, share.participants, share.answers) == (("real", 100), 0.5, 3, 11)
    assert share.low < 0.2 and share.high > 0.8


@pytest.mark.parametrize("people", [[1, 1, 1], [1, 2, 3]])
def test_three_answers_that_agree_have_wilsons_wide_interval(people):
    share = shares.share_of([answered(person, 1) for person in people])
    assert (share.low, share.high) == pytest.approx((3 / (3 + 1.96**2), 1))


@pytest.mark.parametrize(("people", "answers"), [(2, 2), (3, 30), (15, 10)])
@pytest.mark.parametrize(("a", "b"), [(2, 2), (36, 4)])
def test_intervals_cover_the_truth_when_people_differ(people, answers, a, b):
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        judged = random.random((people, answers)) < random.beta(a, b, (people, 1))
        share = shares.share_of([answered(person, real) for person, row in enumerate(judged) for real in row])
        covered.append(share.low <= a / (a + b) <= share.high)
    assert np.mean(covered) > 0.91


def test_what_is_flagged():
    kinds = [
        {},
        {"showings": None, "hidden": None},
        {"showings": 2},
        {"hidden": 1},
        {"shown_ms": 2000},
        {"shown_ms": 17},
    ]
    flags = [shares.flag(answered(1, 1, **fields)) for fields in kinds]
    assert flags == ["", "", "shown more than once", "tab hidden", "mistimed", "mistimed"]


def test_the_report_marks_the_unfinished_and_leaves_out_flagged_answers(app, cli, tmp_path):
    client = app.test_client()
    for name, count in [("all", 6), ("some", 2)]:
        base = enrol(client, name)
        for number in range(PRACTICE_TRIALS + count):
            for showing in "aab" if name == "some" else "aa":  # The same name is the same showing, sent again.
                client.post(f"{base}/{number}/showings", json={"showing": showing})
            planned = client.get(base).json["trial"]["planned_ms"]
            client.post(f"{base}/{number}", json=ANSWER | {"real": name == "all", "shown_ms": float(planned)})
    cli("study-report", tmp_path)
    rows = list(csv.DictReader((tmp_path / "answers.csv").open(encoding="utf-8-sig")))
    assert [(row["flag"], row["finished"]) for row in rows] == [("", "1")] * 6 + [("shown more than once", "0")] * 2
    assert len({row["image"] for row in rows[:6]}) == 6
    text = re.sub(r"(<[^>]*>|\s)+", " ", (tmp_path / "report.html").read_text())
    assert "real 100% 44% to 100% 1 3" in text and "all yes 6 of 6 0 some NO 2 of 6 2" in text


def test_a_long_name_covers_none_of_the_plot():
    share = shares.share_of([answered(1, 1)])
    figure = results.plot_shares({(f"run {'x' * 96}{source}", time): share for source in "abc" for time in (50, 100)})
    figure.draw_without_rendering()
    legend, plot = figure.legends[0].get_window_extent(), figure.axes[0].get_tightbbox()
    assert not legend.overlaps(plot) and legend.width < figure.bbox.width and plot.height > 3 * figure.dpi


def test_other_models_samples_take_part_with_equal_shares(trained, noise_file, shapes_file, tmp_path):
    np.save(samples := tmp_path / "samples.npy", np.load(noise_file)["x_train"][:11, 1:-1, 1:-1])
    store = stimuli.prepare(tmp_path, [trained, samples], None, Hints())
    trials = store.trials(store.enrol("A", 2000))
    assert store.most_trials() == 27 and len({trial["image"] for trial in trials}) == PRACTICE_TRIALS + 27
    counts = Counter(trial["source"] for trial in trials[PRACTICE_TRIALS:])
    assert counts == {"real": 9, f"run {trained}": 9, f"samples {samples}": 9}
    assert {Image.open(io.BytesIO(store.png(trial["image"]))).size for trial in trials} == {(14, 14)}
    np.save(samples, np.zeros((20, 5)))
    with pytest.raises(ValueError, match="cannot take features"):
        stimuli.prepare(tmp_path / "other", [samples], shapes_file, Hints())
