"""Labels, masks, boxes and one logit through `calibrate`, `run`, `audit` and `bench`."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import task_kit
from browser import shown_in_chromium
from PIL import Image
from run_kit import column, film, interrupting, rows
from task_kit import MODELS, painted, scene

from staysharp import zoo
from staysharp.apps.run.loop import Predictor
from staysharp.bench.results import read_runs
from staysharp.bench.scorers import FindingScorer
from staysharp.core.adapter import Adapter
from staysharp.errors import OptionError

CASES = [
    ("masks", "masks", "mIoU"),
    ("boxes", "coco.json", "AP50"),
    ("listed", "yolo", "AP50"),
    ("tags --task multilabel", "tags.csv", "mAP"),
    ("squashed", "tags.csv", "mAP"),
]
EACH = pytest.mark.parametrize(("model", "labels", "metric"), CASES, ids=lambda value: value.split()[0])


@pytest.fixture
def do(command):
    task_kit.write_scenes(6)

    def do(model, arguments="", verb="run scenes", **more):
        out, err = command(
            f"{verb} --model {MODELS}:{model} --device cpu --precision float32 {arguments}", **more
        )
        return err if more.get("status") else " ".join(out.split())

    return do


def record(name="predictions.csv"):
    return json.loads(Path(f"{name}.run.json").read_text())


def mask(path):
    return np.array(Image.open(path))


def written():
    files = (path for path in Path().rglob("*") if path.is_file() and "predictions.csv" in str(path))
    return {path: path.read_bytes() for path in files if path.suffixes[-2:] != [".run", ".json"]}


@EACH
def test_both_models_are_scored_and_a_resumed_run_is_an_unbroken_one(do, model, labels, metric):
    arguments = f"--labels {labels} --method bn --compare-frozen --batch-size 2 --report page.html"
    printed = do(model, arguments)
    scores, whole = record()["scores"], written()
    assert scores["frozen"][metric] > 97
    assert f"{metric}: {scores['adapted'][metric]:.2f}% (frozen {scores['frozen'][metric]:.2f}%)" in printed
    assert "audit" not in printed
    assert Path("page.html").read_text().count("<b>Frozen</b>") == 6
    arguments += " --overwrite --state s --save-every 0"
    with interrupting(Adapter, "save", 3):
        do(model, arguments, status=130)
    assert written().items() >= whole.items()
    assert "resumed after 4 rows" in do(model, arguments)
    assert (record()["scores"], written()) == (scores, whole)
    assert f"{metric}: {scores['adapted'][metric]:.2f}%" in do(model, arguments)


def test_masks_and_boxes_are_in_the_upright_pictures_own_pixels(do):
    large = scene(0).repeat(8, 0).repeat(8, 1)  # which is decoded at a reduced scale
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(painted(large))).save("scenes/s0.jpg", exif=exif, quality=95)
    do("masks", "--method source")
    assert column("mask")[:2] == ["predictions.csv.masks/s0.jpg.png", "predictions.csv.masks/s0.png.png"]
    assert Image.open(column("mask")[0]).mode == "P"
    assert (mask(column("mask")[0]) == large).mean() > 0.99
    do("boxes", "--method source --overwrite")
    found = {each["class_name"]: each["box"] for each in json.loads(column("boxes")[0])}
    assert found == {"red": [0, 0, 512, 256], "green": [128, 64, 256, 192]}


def test_a_region_is_put_back_in_its_place(do):
    do("masks", "--method source --roi 8,0,32,32 --labels masks")
    expected = np.full((32, 64), 255)
    expected[:, 8:40] = scene(1)[:, 8:40]
    assert (mask("predictions.csv.masks/s1.png") == expected).mean() > 0.99
    assert record()["scores"]["adapted"]["mIoU"] > 97
    do("boxes", "--method source --roi 8,0,32,32 --output boxes.jsonl")
    first = json.loads(Path("boxes.jsonl").read_text().splitlines()[0])
    assert sorted(each["box"] for each in first["boxes"]) == [[8, 0, 40, 32], [16, 8, 32, 24]]


def test_cocos_own_tools_read_the_results(do):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    do("boxes", "--method bn --labels coco.json --shadow")
    for model, name in (("frozen", "coco.json"), ("adapted", "adapted.coco.json")):
        truth = COCO("coco.json")
        evaluation = COCOeval(truth, truth.loadRes(f"predictions.csv.{name}"), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        assert record()["scores"][model] == pytest.approx(
            {"AP": 100 * evaluation.stats[0], "AP50": 100 * evaluation.stats[1]}
        )


def test_a_shadow_run_gives_the_frozen_labels(do):
    do("squashed", "--method source --output frozen.csv")
    do("squashed", "--method bn --shadow")
    assert column("labels") == [row["labels"] for row in rows("frozen.csv")] != column("adapted_labels")
    assert {each["class_name"] for each in json.loads(column("labels")[0])} == {"red", "green"}
    do("squashed", "--method source --threshold 0 --overwrite")
    assert len(json.loads(column("labels")[0])) == 3


def test_nothing_but_earlier_masks_is_ever_replaced(do):
    do("masks")
    Path("predictions.csv").unlink()
    assert "predictions.csv.masks exists already" in do("masks", status=1)
    shutil.copy("masks/s0.png", "predictions.csv.masks/s0.png")
    before = written()
    assert "s0.png is not a mask of an earlier run" in do("masks", "--overwrite", status=1)
    assert "taken for input" in do("masks", "--output scenes/out.csv", status=1)
    with interrupting(Predictor, "__call__", 2):
        do("masks", "--output predictions.csv2 --batch-size 2", status=130)
    assert written() == before


def test_unreadable_pictures_and_misfit_masks_are_counted(do):
    Path("scenes/s1.png").write_text("no picture")
    Image.fromarray(scene(2).T).save("masks/s2.png")
    Path("masks/s3.png").unlink()
    printed = do("masks", "--labels masks")
    assert "Scored: 3 of" in printed
    assert "s2.png is 32 × 64, but the upright picture is 64 × 32" in printed
    assert [bool(cell) for cell in column("mask")] == [True, False, True, True, True, True]


def test_masks_of_a_video_and_of_a_shuffled_folder(do):
    film("clip.mov", [painted(scene(index)) for index in range(3)])
    do("masks", "--method source", "run clip.mov")
    assert [(row["frame"], mask(row["mask"]).max()) for row in rows()] == [("0", 1), ("1", 2), ("2", 1)]
    do("masks", "--method source --shuffle --overwrite")
    assert [mask(path).max() for path in column("mask")] == [1, 2] * 3
    assert len(list(Path("predictions.csv.masks").iterdir())) == 6


def test_masks_of_paths_on_standard_input(do):
    row = json.loads(do("masks", "--format jsonl", "run -", stdin=b"scenes/s0.png\n"))
    assert mask(io.BytesIO(base64.b64decode(row["mask"]))).shape == (32, 64)
    for index in (0, 1):
        do("masks", "--output predictions.csv --state s", "run -", stdin=f"scenes/s{index}.png\n".encode())
    assert [mask(path).max() for path in column("mask")] == [1, 2]


@pytest.mark.parametrize("model", ["masks", "boxes", "tags --task multilabel"])
def test_a_plain_folder_calibrates_and_the_reference_names_the_task(do, command, model):
    for index in range(6, 40):
        Image.fromarray(painted(scene(index), index)).save(f"scenes/s{index}.png")
    assert "Images: 40 of 40 Task:" in do(model, "--output ref", "calibrate scenes")
    do(model.split()[0], "--reference ref --option gate=false")
    assert "class_index" not in rows()[0]
    do(model, "--source-data scenes --overwrite")
    assert "cannot serve task=" in command("audit predictions.csv --pick 4", 1).err


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        ("masks", "--top-k 2", "--top-k cannot"),
        ("tags", "--threshold 0.2", "--threshold is for"),
        ("masks", "--method eta", "'eta'"),
        ("masks", "--task detection", "task='detection'"),
        ("tags", "--task multi", "multilabel"),
    ],
)
def test_refusals(do, model, arguments, cause):
    assert cause in do(model, arguments, status=1)
    assert not written()


def test_a_dense_model_sees_the_whole_picture_in_smaller_batches():
    large = zoo.load(f"{MODELS}:masks", size=(512, 512))
    assert (large.batch_size, large.preprocessing.crop, large.preprocessing.squash) == (4, 1, True)
    assert zoo.load(f"{MODELS}:tags", size=512).batch_size == 64
    with pytest.raises(OptionError, match="no --crop"):
        zoo.load(f"{MODELS}:masks", crop=0.5)


@EACH
def test_bench(do, command, model, labels, metric):
    arguments = (
        f"--labels {labels} --method source,bn --stream continual,clean --corruptions contrast,darkness"
    )
    printed = do(model, f"{arguments} --output out", "bench --data scenes")
    assert f"{metric} " in printed
    runs = {(run.method, run.stream): run for run in read_runs(Path("out"))}
    do(model, f"--labels {labels} --method source")
    assert runs["source", "clean"].score.figures == pytest.approx(record()["scores"]["adapted"])
    shifted = runs["source", "continual"]
    assert shifted.accuracy == pytest.approx(np.mean([each.accuracy for each in shifted.domains.values()]))
    assert {
        (row["accuracy"], bool(row[metric])) for row in rows("out/summary.csv") + rows("out/domains.csv")
    } == {("", True)}
    command("report out")
    assert f"{metric} on continual" in Path("out/report.md").read_text()
    assert "ccuracy (%)" not in Path("out/report.html").read_text()


def test_bench_resumes_and_knows_its_labels_by_their_contents(do):
    def bench(arguments, **more):
        common = "--method tent+dss --corruptions contrast,darkness --batch-size 2 --checkpoint-seconds 1e-9"
        return do("masks", f"{common} {arguments}", "bench --data scenes", **more)

    bench("--labels masks --output whole")
    with interrupting(FindingScorer, "add", 5):
        bench("--labels masks --output out", status=130)
    bench("--labels masks --output out")
    assert read_runs(Path("out"))[0].domains == read_runs(Path("whole"))[0].domains
    assert "reused" in bench(f"--labels {shutil.copytree('masks', 'moved')} --output out")
    Image.fromarray(scene(1)).save("moved/s0.png")
    assert "reused" not in bench("--labels moved --output out")
    assert "PNG masks" in bench("--output out", status=1)
    assert "The correlated stream cannot" in bench("--labels masks --stream correlated --dry-run", status=1)
    assert "dwell cannot" in bench("--labels masks --option dwell=2 --dry-run", status=1)


def test_the_report_opens_in_a_browser(do, tmp_path):
    Path("names.txt").write_text("<i>red\ngrün\n青")
    do("boxes", "--method bn --compare-frozen --class-names names.txt --report page.html")
    shown = shown_in_chromium(tmp_path / "page.html", tmp_path)
    assert shown.count("<b>Adapted</b>") == 6
    assert "1 × &lt;i&gt;red" in shown
