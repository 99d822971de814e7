"""Which frames and pixels are classified, and which are scored."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from camera_kit import picture
from PIL import Image
from run_kit import COMMON, column, film, interrupting
from torch import nn

import staysharp
from staysharp import cli
from staysharp.apps.adapters import fingerprint_reference
from staysharp.apps.run import progress
from staysharp.apps.run.loop import Predictor
from staysharp.apps.run.ranges import Ranges
from staysharp.core import storage
from staysharp.errors import InputError
from staysharp.zoo import Classifier, Preprocessing

FROZEN = "--method source"
TABLE = "first,last,label\n0,1,red\n4,4,1\n"


@pytest.fixture(autouse=True)
def _video(run):
    film("a.mov", [picture(number) for number in range(12)])


def read(content, files=("a.mov",), names=("red", "green", "blue")):
    Path("l.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    module = nn.Identity()
    ranges = Ranges(Path("l.csv"), files, Classifier(module, Preprocessing(), list(names)))
    return [ranges.label(file, frame) for file in files for frame in range(6)]


def test_stride_and_region_of_a_video(run):
    run(f"{FROZEN} --stride 4 --roi 0,0,16,16", "a.mov")
    assert (column("frame"), column("class_index")) == (["0", "4", "8"], ["1", "2", "0"])


def test_a_region_of_a_large_jpeg_is_in_its_own_pixels(run):
    Image.fromarray(picture(0)).resize((640, 480)).save("in/large.jpg")
    run(f"{FROZEN} --roi 100,100,50,50")
    assert column("class_name")[-1] == "green"
    assert "outside the picture, which is 4 wide" in column("error")[0]
    run(f"{FROZEN} --roi 100,100,50,50 --overwrite --output predictions.csv", "-", stdin=b"in/large.jpg")
    assert column("class_name") == ["green"]


def test_calibrate_crops_alike(monkeypatch, capsys):
    images = np.random.default_rng(0).integers(0, 256, (32, 12, 12, 3), dtype=np.uint8)
    np.save("whole.npy", images)
    np.save("cut.npy", images[:, 2:8, 1:6])
    for arguments in ("whole.npy --roi 1,2,5,6 --output a", "cut.npy --output b", "whole.npy --output c"):
        monkeypatch.setattr(sys, "argv", f"staysharp calibrate {COMMON} {arguments}".split())
        with pytest.raises(SystemExit, match="0"):
            cli.main()
    a, b, c = map(fingerprint_reference, "abc")
    assert a == b != c
    monkeypatch.setattr(sys, "argv", f"staysharp calibrate {COMMON} cut.npy --roi 1,2,5,6 --output d".split())
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert "outside the picture" in capsys.readouterr().err


@pytest.mark.parametrize("version", [2, progress.VERSION])
def test_resuming_notices_each_change(run, version):
    command = "--state s --save-every 0"
    Path("l.csv").write_text(TABLE)
    with interrupting(Predictor, "__call__", 2):
        run(command, "a.mov", status=130)
    if version == 2:
        saved = storage.read("s")
        values = json.loads(saved["metadata"][progress.KEY]) | {"version": 2}
        values["history"] = {"frames": 0, "width": 32, "bins": [], "shifts": [], "recent": []}
        del values["brief"]
        for part, keys in (
            ("command", "stride roi labels shadow"),
            ("summary", "dropped reconnections adapted"),
        ):
            for key in keys.split():
                del values[part][key]
        storage.write("s", saved | {"metadata": {progress.KEY: json.dumps(values)}})
    for name, value in (("stride", "2"), ("roi", "0,0,8,8"), ("labels", "l.csv")):
        assert f"cannot resume: {name} is" in run(f"{command} --{name} {value}", "a.mov", status=1)
    assert "resumed after 4 rows" in run(command, "a.mov")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--stride 2", "needs video"),
        ("--labels l.csv", "needs video"),
        ("--max-frames 2", "need a camera"),
        ("--roi 1,2,3", "left, top, width and height"),
        ("--roi 0,0,0,4", "left, top, width and height"),
        ("--runtime openvinno", "Try: openvino"),
        ("--runtime openvino --device cuda", "runs on the CPU"),
    ],
)
def test_options_that_do_not_fit(run, arguments, cause):
    assert cause in run(arguments, status=1)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_both_models_run_in_the_runtime(run, runtime, monkeypatch):
    if not find_spec(runtime):
        pytest.skip(f"needs {runtime}")
    adapt = Mock(wraps=staysharp.adapt)
    monkeypatch.setattr(staysharp, "adapt", adapt)
    assert f"Runtime: {runtime}" in run(f"--runtime {runtime} --device auto --compare-frozen", "a.mov")
    assert [call.kwargs["runtime"] for call in adapt.call_args_list] == [runtime] * 2
    assert column("class_index") == ["0", "1", "2"] * 4


def test_only_labelled_frames_are_scored(run):
    Path("l.csv").write_text(TABLE)
    summary = run(f"{FROZEN} --labels l.csv --compare-frozen --report r.html", "a.mov")
    assert "Accuracy: 66.67% (2 of 3) Frozen: 66.67% (2 of 3)" in summary
    assert "red: 2 images, recall 50.0%" in summary
    assert "100.00% (2 of 2)" in run(f"{FROZEN} --labels l.csv --stride 2 --overwrite", "a.mov")
    assert "named twice" in run("--labels l.csv --output l.csv --overwrite", "a.mov", status=1)
    Path("l.csv").write_text("50,60,red")
    assert "cannot score: no frame" in run(f"{FROZEN} --labels l.csv --overwrite", "a.mov")


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        'sep=;\rMonday;;\r\rClass;Start frame;End_Frame;Note\r;;;\r RED ;0;1,0;"a\rb"\r1.0;4;4\r;5;5',
        "\n4.0e+00,4,green\n0,0,red\n0,1,red\n1,1,red",
        "clips\\A.MOV,0,1,red\na,4,4,green\nb.mov,5,5,blue",
    ],
)
def test_a_table_is_read_however_it_was_saved(content):
    assert read(content) == [0, 0, None, None, 1, None]


def test_several_videos_and_numbers_as_names():
    table = "file,first,last,label\nx/a.mov,0,5,0\ny/a.mov,0,5,1"
    assert read(table, ["x/a.mov", "y/a.mov"], names="123") == [0] * 6 + [1] * 6
    with pytest.raises(InputError, match="line 2: it could be about x or y"):
        read(TABLE, ["x", "y"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{TABLE}\n1,2,blue", "line 5: frame 1 has another class on line 2"),
        ("0,9,red\n1,2,red\n5,6,blue", "line 3: frame 5 has another class on line 1"),
        (f"{TABLE}7,8,pink", "line 4: 'pink' is not a class"),
        (f"{TABLE}7,8,3", "line 4: '3' is not a class"),
        (f"{TABLE}8,7,red", "line 4: the range ends"),
        (f"{TABLE}7,1.000,red", "line 4: last must be a whole number"),
        (f"{TABLE}7,1,000,red", "line 4: it has too many cells"),
        ('first,last,label,note\n0,1,red,"a\n4,4,1,b', "line 2: a cell opens"),
        ("start time,end time,label\n0,1,red", "needs a header row"),
        ("b.mov,0,1,red", "line 1 is about 'b.mov'"),
        ("first,last,label\n", "no row with a label"),
        ("0,1,rosé".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)
