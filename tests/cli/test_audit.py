import base64
import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import chromium, wait_for
from filelock import FileLock
from PIL import Image
from run_kit import PLUGIN, film, interrupting, pack, rows, tinted

from staysharp.apps.audit import picking
from staysharp.apps.run.loop import Predictor
from staysharp.core import storage

NAMES = ["red", "green", "blue"]
BN = "--method bn --batch-size 30 --precision float32"
MANY = """
def many():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
    nn.init.eye_(module[3].weight), nn.init.zeros_(module[3].bias)
    names = [f"kind {index}" for index in range(996)] + ["crane", "crane", "=1+1", "</script><b id=loose>"]
    return Classifier(module, Preprocessing((4, 4), (0, 0, 0), (1, 1, 1)), names)
"""


@pytest.fixture
def ran(run):
    np.save("a.npy", tinted())
    run(BN, "a.npy")


def content(page="labels.html"):
    return json.loads(re.search(r'id="content">(.*?)</script>', Path(page).read_text())[1])


def sheet(path="labels.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[1:]


def truth(row):
    return (int(row[0].partition("-")[2]) - 1) % 3


def fill(label=lambda row: NAMES[truth(row)], path="filled.csv"):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["id", "file", "frame", "label"], *([*r[:3], label(r)] for r in sheet())])


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("=pictures --shuffle", "p.csv"),
        ("=pictures --shadow", "p.jsonl"),
        ("a.npy --top-k 2 --compare-frozen", "p.csv"),
        ("a.tar", "p.csv"),
        ("a.tar empty.npy", "p.jsonl"),
        ("a.mov", "p.jsonl"),
        ("twice.mov --stride 2 --roi 0,0,4,4", "p.csv"),
    ],
)
def test_labelling_every_row_gives_the_exact_figures(run, audit, source, output):
    images = tinted()
    Path("=pictures").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"=pictures/={index}.png")
    pack("a.tar", {f"{n}.png": Path(f"=pictures/={n}.png").read_bytes() for n in range(30)})
    Path("empty.npy").touch()
    np.save("a.npy", images)
    film("a.mov", images)
    film("twice.mov", np.pad(images.repeat(2, 0), ((0, 0), (0, 4), (0, 4), (0, 0))))
    run(f"{BN} --output {output}", source)
    assert "33.3% of the answers differ" in audit("--pick 50", output)
    for row, item in zip(sheet(), content()["items"], strict=True):
        picture = np.array(Image.open(io.BytesIO(base64.b64decode(item["jpeg"]))))
        assert (picture.mean((0, 1)) - [120, 0, 100]).argmax() == truth(row)
        assert not row[1].startswith(("=", "/"))
    fill()
    report = audit("--labels filled.csv", output)
    assert "Accuracy: 100.0% (100.0 to 100.0) Frozen: 66.7% (66.7 to 66.7) Gain: +33.3 points" in report
    assert "green: 100.0% (100.0 to 100.0), frozen 0.0% (0.0 to 0.0), from 10 labels" in report
    assert "Verdict: Adapting helps" in report


@pytest.mark.usefixtures("ran")
def test_a_sheet_is_read_as_spreadsheets_save_it_and_partly_filled(audit):
    assert "10 of 30 rows, 8 of them with a changed answer" in audit("--pick 10")
    assert "no labels yet" in audit("--labels labels.csv", status=1)
    first = sheet()[:7]
    fill(lambda row: "unclear" if row == first[0] else NAMES[truth(row)] if row in first else "")
    expected = audit("--labels filled.csv")
    assert "6 of 10 picked rows; 1 unclear" in expected
    cells = ["?", f"{truth(first[1])},0", *(NAMES[truth(row)].upper() for row in first[2:])]
    lines = [f" {cell} ;{row[0].upper()};seen" for cell, row in zip(cells, first, strict=True)]
    Path("saved.csv").write_text("\r\n".join(["Monday;;", ";;", "Label;ID;By", *lines[::-1], ";;"]), "utf-16")
    assert audit("--labels saved.csv") == expected
    fill(lambda row: "?")
    assert "Accuracy: unknown" in audit("--labels filled.csv")


@pytest.mark.usefixtures("ran")
def test_labels_that_do_not_fit_are_refused(run, audit):
    audit("--pick 10")
    key = sheet()[0][0]
    for lines, cause in [
        (f"{key},purple", "line 2: 'purple' is not a class"),
        (f"{key},red\n{key},blue", "line 3: k"),
        (f"{key},red\nk000000-1,red", "not picked together"),
        ("k000000-1,red", "were not picked from"),
        ("7,red", "not an id"),
    ]:
        Path("bad.csv").write_text(f"id,label\n{lines}\n")
        assert cause in audit("--labels bad.csv", status=1)
    fill()
    run("--method source --overwrite", "a.npy")
    assert "has changed since these rows were picked" in audit("--labels filled.csv", status=1)


@pytest.mark.usefixtures("ran")
def test_labels_are_never_overwritten(audit):
    audit("--pick 10")
    fill(path="filled.csv")
    shutil.move("filled.csv", "labels.csv")
    Path("page.html").write_text("mine")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    for output in ("labels.csv", "page.csv", "predictions.csv"):
        assert "exists already" in audit(f"--pick 12 --output {output}", status=1)
    audit("--labels labels.csv --state labels.csv", status=1)
    audit("--pick 12 --output more.csv")
    assert before == {path: path.read_bytes() for path in before}
    assert "10 of 10" in audit("--labels labels.csv")


def test_input_that_cannot_be_read_again_says_so(run, audit):
    run("--output live.csv", "-", stdin=b"in/frame_0.png\n")
    assert "cannot be read again" in audit("--pick 4", "live.csv", status=1)
    run("--method bn")
    Path("in/frame_7.png").unlink()
    assert "'frame_7.png' is not as it was" in audit("--pick 4", status=1)
    Path("other.py").write_text(PLUGIN.replace("*= 4", "*= 40"))
    record = Path("predictions.csv.run.json")
    record.write_text(record.read_text().replace("mine.py", "other.py"))
    assert "no longer those" in audit("--pick 4", status=1)
    record.unlink()
    assert "a finished run leaves" in audit("--pick 4", status=1)
    assert not list(Path().glob("labels.*"))


def test_a_long_run_is_compared_in_part_and_from_any_folder(run, audit, monkeypatch):
    np.save("a.npy", tinted(300))
    Path("names.txt").write_text("r\ng\nb\n")
    run(f"{BN} --class-names names.txt", "a.npy")
    monkeypatch.setattr(picking, "MOST_COMPUTED", 60)
    monkeypatch.chdir("in")
    assert "going by 60 rows drawn at random" in audit("--pick 60", "../predictions.csv")
    fill(lambda row: "rgb"[truth(row)])
    gain = re.search(
        r"Gain: \S+ points \((\S+) to (\S+)\)", audit("--labels filled.csv", "../predictions.csv")
    )
    assert float(gain[1]) < 100 / 3 < float(gain[2]) < float(gain[1]) + 30


def test_the_state_learns_and_keeps_its_progress(run, audit):
    np.save("a.npy", tinted())
    run(f"{BN} --state s", "a.npy")
    audit("--pick 30")
    fill(lambda row: NAMES[0 if truth(row) == 1 else truth(row)])  # they side with the frozen model
    with FileLock(".s.lock"):
        assert "Another run is using s" in audit("--labels filled.csv --state s", status=1)
    np.save("b.npy", tinted(60))
    command = f"{BN} --state s --output b.csv --save-every 0"
    with interrupting(Predictor, "__call__", 2):
        run(command, "b.npy", status=130)
    progress = storage.read("s")["metadata"]
    report = audit("--labels filled.csv --state s")
    assert "Adapting does harm: -33.3 points" in report
    assert "the frozen model answers from now on" in report
    assert storage.read("s")["metadata"] == progress
    assert "resumed after 30 rows" in run(command, "b.npy")
    assert [row["adapted"] for row in rows("b.csv")] == ["1"] * 30 + ["0"] * 30


def test_a_new_state_begins_with_the_labels(run, audit):
    np.save("a.npy", tinted())
    run("", "a.npy")
    audit("--pick 20")
    fill()
    assert "s (new) has the labels" in audit("--labels filled.csv --state s")
    run("--state s --output next.csv", "a.npy")
    assert json.loads(Path("next.csv.run.json").read_text())["health"]["labels"] == 20


def saved(tab, folder):
    tab.click("#save")
    wait_for((folder / "downloads/labels.csv").exists)
    return [row[3] for row in sheet("downloads/labels.csv")]


@pytest.mark.usefixtures("ran")
def test_the_page_takes_keys_and_clicks_and_survives_a_reload(audit, tmp_path):
    audit("--pick 6")
    with chromium(tmp_path) as tab:
        tab.open(tmp_path / "labels.html")
        tab.press("1", "3", "ArrowLeft", "2", "?", "1", "ArrowLeft", "Backspace", "ArrowRight")
        tab.click("#choices button:nth-child(3)")
        tab.open(tmp_path / "labels.html")
        assert tab.text("#count") == "4 of 6 done"
        assert tab.text("#title") == f"Picture 4: a.npy, frame {sheet()[3][2]}"
        assert tab.value("document.getElementById('picture').naturalWidth") == 4
        assert saved(tab, tmp_path) == ["red", "green", "unclear", "", "blue", ""]
    assert "3 of 6 picked rows; 1 unclear" in audit("--labels downloads/labels.csv")


def test_the_page_finds_one_of_1000_classes_and_names_stay_text(run, audit, tmp_path):
    Path("mine.py").write_text(PLUGIN + MANY)
    run("--model mine.py:many --method source")
    audit("--pick 5")
    with chromium(tmp_path) as tab:
        tab.open(tmp_path / "labels.html")
        tab.press(*"kind 512", "Enter", *"/997", "Enter", *"=1", "Enter", *"loose", "Enter", "1")
        assert tab.value("document.getElementById('loose') === null")
        guess = f"kind {truth(sheet()[4])}"
        assert saved(tab, tmp_path) == ["kind 512", "997", "'=1+1", "</script><b id=loose>", guess]
    report = audit("--labels downloads/labels.csv")
    assert all(f"Recall: {name}:" in report for name in ("kind 512", "crane", "=1+1"))
    assert "unknown for 995 of the classes" in report
