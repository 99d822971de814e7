import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from run_kit import COMMON, column, drifting, interrupting, rows, tinted

from staysharp.apps import wording
from staysharp.apps.run.loop import Predictor
from staysharp.monitor.health import Estimate

BN = "--method bn --batch-size 30 --precision float32"
ANSWER = ("class_index", "class_name", "confidence")


def answers(path, prefix=""):
    return [[row[prefix + name] for name in ANSWER] for row in rows(path)]


def record():
    return json.loads(Path("predictions.csv.run.json").read_text())


def test_rows_say_what_was_adapted_or_skipped(run):
    images = tinted()
    images[4], images[9] = images[3], 0
    np.save("a.npy", images)
    assert "Nothing was adapted" in run("--method source --precision float32 --output frozen.csv", "a.npy")
    assert {row["adapted"] for row in rows("frozen.csv")} == {"0"}
    assert answers("frozen.csv", "frozen_") == answers("frozen.csv")
    run(BN, "a.npy")
    assert [at for at, cell in enumerate(column("skipped")) if cell == "1"] == [4, 9]
    assert (set(column("adapted")), set(column("frozen_class_index"))) == ({"1"}, {""})
    run(f"{BN} --compare-frozen --overwrite", "a.npy")
    assert answers("predictions.csv", "frozen_") == answers("frozen.csv")


def test_a_shadow_run_gives_the_frozen_answers_and_records_the_adapted(run):
    np.save("a.npy", tinted(60))
    Path("l.csv").write_text("first,last,label\n" + "".join(f"{n},{n},{n % 3}\n" for n in range(60)))
    run("--method source --precision float32 --top-k 2 --output frozen.csv", "a.npy")
    run(f"{BN} --output adapted.csv", "a.npy")
    command = f"{BN} --top-k 2 --labels l.csv --state s --save-every 0"
    with interrupting(Predictor, "__call__", 2):
        run(f"{command} --shadow", "a.npy", status=130)
    assert "cannot resume: shadow" in run(command, "a.npy", status=1)
    summary = run(f"{command} --shadow", "a.npy")
    assert [{name: row[name] for name in rows("frozen.csv")[0]} for row in rows()] == rows("frozen.csv")
    assert answers("predictions.csv", "adapted_") == answers("adapted.csv") != answers("frozen.csv")
    assert "Verdict: Adapting helps: +33.3 points of accuracy against the frozen model, on 60" in summary


@pytest.mark.parametrize("method", ["auto", "tent"])
def test_a_labelled_reference_gives_estimates(run, command, method):
    images = drifting(400)
    np.savez("clean.npz", images=images[:200], labels=images[:200].mean((1, 2)).argmax(1))
    np.save("a.npy", images[200:])
    assert "cannot estimate accuracy" in command(f"calibrate a.npy {COMMON} --output bare").out
    assert "estimate their accuracy" in command(f"calibrate clean.npz {COMMON} --output labelled").out
    assert "Estimate: none." in run(f"--method {method} --batch-size 50 --reference bare", "a.npy")
    assert record()["health"]["accuracy"] is record()["estimates"]["accuracy"] is None
    summary = run(f"--method {method} --batch-size 50 --reference labelled --overwrite", "a.npy")
    accuracy = record()["health"]["accuracy"]
    assert record()["estimates"]["accuracy"] == pytest.approx(accuracy)
    assert f"Estimate: accuracy {wording.percent(Estimate(**accuracy))}" in summary
    assert summary.endswith(record()["verdict"])


def test_an_alert_names_its_class(run):
    np.save("a.npy", np.concatenate([drifting(1500), drifting(2000)[1500:] // np.uint8([2, 1, 2])]))
    summary = run("--method source --batch-size 100", "a.npy")
    assert re.search("Alert: The rate of “green” has left its usual range", summary)
    assert ("class_rate", 1) in [(each["kind"], each["class_index"]) for each in record()["alerts"]]


def test_a_live_run_prints_an_alert_once_as_it_arises(command):
    Image.new("RGB", (4, 4)).save("black.png")
    with interrupting(Predictor, "__call__", 24):
        out, err = command(f"run - {COMMON}", 130, b"in/frame_0.png\n" + b"black.png\n" * 200)
    assert err.count("Alert:      The camera shows next to nothing") == 1
    assert "Alert" not in out


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        ((0.05, 0.01, 0.09), "Adapting helps: +5.0 points (+1.0 to +9.0)"),
        ((-0.05, -0.09, -0.01), "Adapting does harm: -5.0 points"),
        ((0.05, -0.01, 0.09), "It is not clear"),
        ((-0.0001, -0.005, 0.005), "Adapting makes next to no difference: +0.0 points"),
    ],
)
def test_a_verdict_is_as_firm_as_its_interval(gain, words):
    assert wording.verdict(Estimate(*gain), "by labels").startswith(words)


def test_an_estimate_is_not_stated_as_a_fact():
    assert wording.verdict(Estimate(0.05, 0.01, 0.09), "", measured=False).startswith(
        "Adapting seems to help:"
    )
