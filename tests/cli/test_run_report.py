import json
import re
from dataclasses import asdict
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import shown_in_chromium
from run_kit import COMMON, drifting, rows, tinted

from staysharp.apps.run import history
from staysharp.apps.run.frames import Frame
from staysharp.apps.run.loop import Answer, Predictor
from staysharp.apps.run.rows import Guess, Row
from staysharp.monitor.alerts import SHIFTED
from staysharp.monitor.health import Estimate, Health

REPORTING = "--batch-size 64 --report r.html"


def page():
    return Path("r.html").read_text().partition("<script>")[0]


def traces():
    figures = map(json.loads, re.findall(r'<script type="application/json">(.*?)</script>', page()))
    return {trace["name"]: trace for figure in figures for trace in figure["data"] if "name" in trace}


def thumbnails():
    return re.findall(r'base64,([^"]*)"><figcaption>([^<]*)', page())


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_a_shift_is_shown_and_the_page_changes_no_answer(run, command, method):
    np.save("clean.npy", drifting(1200)[768:])
    command(f"calibrate clean.npy {COMMON} --output a.reference")
    np.save("a.npy", drifting(768, [320]))
    run(f"--method {method} --reference a.reference --batch-size 64 --output plain.csv", "a.npy")
    summary = run(f"--method {method} --reference a.reference {REPORTING}", "a.npy")
    assert [[*row.values()][:9] for row in rows()] == [[*row.values()][:9] for row in rows("plain.csv")]
    verdict = re.search(r'</h1>\s*<noscript>.*</noscript>\s*<p class="verdict">(.*?)</p>', page())[1]
    assert unescape(verdict) == summary.partition("Verdict: ")[2]
    assert re.findall("<h3>(.*?)</h3>", page())[:4] == [
        "Accuracy",
        "Class rates",
        "Alerts",
        "Changed answers",
    ]
    assert "There is no estimate" in page()
    assert not re.search(r"auto\+|weights", page())
    start = int(re.search(r"The input has shifted: .*?From image (\d+) to", page())[1])
    assert 320 < start <= 512
    assert f"a.npy, frame {start - 1}" in [title for _, title in thumbnails()]


def test_changed_answers_are_counted_and_pictured(run):
    np.save("a.npy", tinted(120))
    run("--method bn --compare-frozen --batch-size 30 --report r.html", "a.npy")
    assert "Adapting changed 33.3% of the answers." in page()
    assert set(traces()["Answer changed"]["y"]) == {33.33}
    assert traces()["green 33.3%"]["y"][-1] == 33.33
    shown = re.findall(r"Adapted: <b>(\w+), \d+%</b></div><div>Frozen: <b>(\w+).*?frame (\d+)", page())
    assert len(shown) == history.MOST_EXAMPLES
    assert {(own, frozen, int(frame) % 3) for own, frozen, frame in shown} == {("green", "red", 1)}


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_the_page_survives_a_resume(run, monkeypatch, method):
    def predict(self, batch, position, real=Predictor.__call__):
        if position == 360:
            raise KeyboardInterrupt
        return real(self, batch, position)

    np.save("a.npy", drifting(600, [320]))
    command = f"--method {method} --batch-size 40 --report r.html"
    run(f"{command} --output whole.csv", "a.npy")
    whole = traces(), thumbnails()
    assert "another --report" in run(command, "a.npy", status=1)
    Path("r.html").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "__call__", predict)
        run(f"{command} --state s --save-every 0", "a.npy", status=130)
    assert "resumed after 360" in run(f"{command} --state s", "a.npy")
    assert (traces(), thumbnails()) == whole
    assert whole[1]


def test_a_live_page_says_that_it_is_not_final(run):
    paths = b"in/frame_0.png\n" * 4
    run("--report r.html --save-every 0", "-", status=1, stdin=paths + b"x" * 2**16)
    assert not Path("r.html").exists()
    run("--report r.html --save-every 0", "-", status=1, stdin=paths + b"\n" * 2**20 + b"\0")
    assert "has not ended" in page()


def test_history_is_bounded_and_keeps_totals_and_the_first_and_last_alerts():
    record, frame = history.History(), Frame("a", pixels=torch.zeros(3, 4, 4).byte())
    answer = Answer([Row(frame, [Guess(0, 0.5)], frozen=Guess(1, 0.5), adapted=True)] * 32)
    for batch in range(2000):
        record.add(answer, pictures=True)
        accuracy = Estimate(0.9 if batch < 1000 else 0.5, 0, 1)
        health = Health(1024, accuracy, class_rates=(1, 0), alerts=(SHIFTED,) * (batch % 20 == 0))
        record.read(health, frame, None, pictures=True)
    total = history.merged(record.bins)
    assert all(
        history.MOST_BINS / 3 < len(each) <= history.MOST_BINS for each in (record.bins, record.readings)
    )
    assert (total["images"], total["adapted"], record.raised, record.changed()) == (64000, 64000, 100, 1)
    assert record.estimate("accuracy") == pytest.approx(0.7, abs=0.01)
    assert [each["start"] // 640 for each in record.alerts] == [*range(20), *range(60, 100)]
    assert len(json.dumps(asdict(record))) < 400_000


def test_chromium_draws_the_page_and_names_stay_text(run, command, tmp_path):
    name = "<b&amp;id=loose>.npy"
    Path("names.txt").write_text("<i>red\ngreen\nblue\n")
    clean = drifting(320)
    np.savez("clean.npz", images=clean, labels=clean.mean((1, 2)).argmax(1))
    command(f"calibrate clean.npz {COMMON} --output a.reference")
    np.save(name, np.concatenate([clean, tinted(300)]))
    run(f"{REPORTING} --method bn --reference a.reference --class-names names.txt", name)
    shown = shown_in_chromium(Path("r.html").resolve(), tmp_path)
    assert shown.count('data-state="drawn"') == 3
    assert "<figcaption>&lt;b&amp;amp;id=loose&gt;.npy, frame" in shown
    assert not re.search("<b&amp|<i>", shown)
    legends = set(re.findall(r'class="legendtext"[^>]*>([^<]*)</text>', shown))
    assert {"Adapted, estimated", "Frozen, estimated", "Answer changed"} <= legends
    assert any(each.startswith("&lt;i&gt;red") for each in legends)
