import json
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import staysharp
from staysharp import streams, zoo
from staysharp.bench import runner
from staysharp.bench.results import read_runs, unfinished_runs
from staysharp.cli import app
from staysharp.core.step_report import StepReport
from staysharp.errors import InputError, OptionError, StateError, StaysharpError

CORRUPTIONS = ["gaussian_noise", "contrast", "brightness"]


def open_stream(bench):
    classifier = zoo.load(f"{bench.folder}/net.py:make")
    options = {"batch_size": 8, "images_per_domain": 32, "corruptions": CORRUPTIONS}
    return classifier, streams.open_stream("continual", bench.folder / "data.npz", classifier, **options)


def resets(run):
    return [row.reset_takes_effect for row in run.trace() if row.reset]


def test_a_run_scores_each_batch_before_learning_from_it(bench):
    (run,) = bench("--method tent --optimizer sgd --lr 0.5 --option momentum=0.5")
    classifier, stream = open_stream(bench)
    adapter = staysharp.adapt(
        classifier.module, "tent", optimizer=lambda params: torch.optim.SGD(params, lr=0.5, momentum=0.5)
    )
    correct, features = [], []
    for batch in stream.batches():
        logits = adapter(classifier.preprocessing.normalize(batch.images))
        correct.append(int((logits.argmax(1) == batch.labels).sum()))
        features.append(adapter.last_step.mean_features)
    assert [row.correct for row in run.trace()] == correct
    assert [row.segment for row in run.trace()] == [0] * 4 + [1] * 4 + [2] * 4
    torch.testing.assert_close(torch.from_numpy(run.features()[1]), torch.stack(features))
    assert run.trainable_parameters == 16
    assert 0 < run.adapter_seconds < run.total_seconds
    assert run.config["fingerprints"]["weights"] == classifier.fingerprint()
    assert run.config["versions"]["torch"].startswith(torch.__version__.partition("+")[0])

    (summary,) = bench.table()
    assert ",".join(summary).startswith("method,reset,stream,seed,images,accuracy,resets,images_per_s,")
    assert float(summary["accuracy"]) == pytest.approx(100 * sum(correct) / 96, abs=1e-3)
    assert (summary["lr"], summary["generated"]) == ("0.5", "True")
    domains = bench.table("domains")
    assert ",".join(domains[0]) == "method,reset,stream,seed,domain,images,accuracy"
    assert [(row["domain"], float(row["accuracy"])) for row in domains] == [
        (name, 100 * sum(correct[4 * index : 4 * index + 4]) / 32) for index, name in enumerate(CORRUPTIONS)
    ]


def test_every_prediction_is_kept_and_scored_by_class(bench, capsys):
    (run,) = bench("--method bn")
    classifier, stream = open_stream(bench)
    adapter = staysharp.adapt(classifier.module, "bn")
    logits = torch.cat([adapter(classifier.preprocessing.normalize(batch.images)) for batch in stream])
    labels, (confidences, guesses) = torch.cat([batch.labels for batch in stream]), logits.softmax(1).max(1)
    kept = run.predictions()
    assert (kept["label"].tolist(), kept["prediction"].tolist()) == (labels.tolist(), guesses.tolist())
    np.testing.assert_allclose(kept["confidence"], confidences, rtol=1e-5)
    assert (run.folder / "predictions.bin").stat().st_size == 6 * 96

    (summary,) = bench.table()
    balanced = 100 * metrics.balanced_accuracy_score(labels, guesses)
    f1 = 100 * metrics.f1_score(labels, guesses, average="macro")
    assert [float(summary[name]) for name in ("balanced_accuracy", "macro_f1")] == pytest.approx(
        [balanced, f1], abs=1e-4
    )
    assert f"balanced accuracy {balanced:.2f}%, macro F1 {f1:.2f}%" in capsys.readouterr().out
    classes = bench.table("classes")
    assert ",".join(classes[0]) == "method,reset,stream,seed,class,images,recall,precision"
    precision, recall, _, images = metrics.precision_recall_fscore_support(
        labels, guesses, average=None, zero_division=np.nan
    )
    written = [[float(cell or "nan") for cell in list(row.values())[4:]] for row in classes]
    np.testing.assert_allclose(
        np.transpose(written), [range(4), images, 100 * recall, 100 * precision], atol=1e-4
    )


def test_classes_go_by_names_that_are_distinct_and_stay_text(bench):
    with (bench.folder / "net.py").open("a") as code:
        code.write(
            "def named():\n    return Classifier(make().module, Preprocessing((32, 32)), ['a', '=b', 'a', 'c'])"
        )
    bench(f"--method source --model {bench.folder}/net.py:named")
    assert [row["class"] for row in bench.table("classes")] == ["a (0)", "'=b", "a (2)", "c"]


@pytest.mark.parametrize(("fast", "automatic"), [(True, "bfloat16"), (False, "float32")])
def test_results_say_which_precision_ran(bench, monkeypatch, fast, automatic):
    monkeypatch.setattr("staysharp.model.precision.fast_at_bfloat16", lambda device: fast)
    bench("--method bn --precision auto,float32")
    assert {row["option_precision"]: row["precision"] for row in bench.table()} == {
        "": automatic,
        "float32": "float32",
    }
    by_class = bench.table("classes")
    assert {row["option_precision"] for row in by_class} == {"", "float32"}
    assert all(0 <= float(row["precision"] or 0) <= 100 for row in by_class)


def test_a_stream_too_short_to_adapt_to_says_so(bench, capsys):
    short = "--corruptions contrast --images-per-domain 15 --batch-size 64"
    bench(f"--method source,bn,auto,tent {short}")
    bench(f"--method tent {short} --batch-size 8")
    bench(f"--method auto {short} --images-per-domain 128")
    flagged = [(row["method"], row["images"]) for row in bench.table() if row["too_short"] == "True"]
    assert flagged == [("auto", "15"), ("tent", "15")]
    lines = capsys.readouterr().out.splitlines()
    assert ["too short to adapt to" in line for line in lines] == [False, False, True, True, False, False]


def test_an_accelerator_makes_no_batch_while_the_method_is_timed(monkeypatch):
    events = []

    def batches(start):
        for _ in range(2):
            events.append(f"made by {threading.current_thread().name}")
            yield streams.Batch(torch.zeros(1, 3, 2, 2), torch.tensor([0]), "fog", 0)

    class Method:
        last_step = StepReport(probabilities=torch.ones(1, 1))

        def __call__(self, images):
            events.append("method")

    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: events.append("wait"))
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: events.append("clock") or 0))
    classifier = SimpleNamespace(preprocessing=SimpleNamespace(normalize=lambda images: images))
    trace = SimpleNamespace(append=lambda *_: None, add=lambda *_: 0)  # and scorer
    for batch, images in runner._batches(SimpleNamespace(batches=batches), 0, classifier, "meta"):
        runner._step(Method(), batch, images, runner.Progress(), trace, trace, sample=False)
    made = f"made by {threading.current_thread().name}"
    assert events == [made, "wait", "clock", "method", "wait", "clock"] * 2


def test_triggers_are_scored_against_the_boundaries(bench):
    oracle, periodic = bench("--method tent --reset oracle,periodic --option every=5")
    assert resets(oracle) == [4, 8]
    assert vars(oracle.detection) == {"boundaries": 2, "hits": 2, "false_alarms": 0, "mean_delay": 0}
    assert resets(periodic) == [5, 10]
    assert periodic.detection.mean_delay == 1.5


def test_mixed_streams_are_scored_by_each_images_domain(bench):
    (run,) = bench("--method bn --stream mixed")
    assert {name: score.images for name, score in run.domains.items()} == dict.fromkeys(CORRUPTIONS, 32)


def test_replay_shifts_the_triggers_resets(bench):
    options = "--images-per-domain 80 --lr 0.3 --option interval=2"
    guide, *replays = bench(f"--method tent+replay --option offset=-1,0,3 {options}")
    assert (guide.reset, guide.method_options["restore"]) == ("abr", "source")
    assert resets(guide)
    for run in replays:
        offset = run.method_options["offset"]
        assert resets(run) == [batch + offset for batch in resets(guide) if batch + offset < 30]
        if offset == 0:
            assert [row.correct for row in run.trace()] == [row.correct for row in guide.trace()]
    assert len(bench(f"--method tent+abr --option restore=source {options}")) == 4  # the guide is that run


def test_the_method_sees_only_the_masked_classes(bench, monkeypatch):
    with np.load(bench.folder / "data.npz") as data:
        images, labels = data["images"], data["labels"] % 2
    np.savez(bench.folder / "data.npz", images=images, labels=labels)
    classifier, stream = open_stream(bench)
    expected = []
    for batch in stream.batches():
        logits = classifier.module(classifier.preprocessing.normalize(batch.images))
        expected.append(int((logits[:, [3, 1]].argmax(1) == batch.labels).sum()))
    real = streams.open_stream

    def masked(*arguments, **options):
        opened = real(*arguments, **options)
        object.__setattr__(opened, "class_mask", [3, 1])
        return opened

    monkeypatch.setattr(streams, "open_stream", masked)
    (run,) = bench("--method source")
    assert [row.correct for row in run.trace()] == expected
    assert [row["class"] for row in bench.table("classes")] == ["3", "1"]


def test_the_feature_sample_is_bounded(bench, monkeypatch):
    monkeypatch.setattr(runner, "FEATURE_SAMPLES", 5)
    rows, features = bench("--method bn")[0].features()
    assert [row.batch for row in rows] == [0, 3, 6, 9]
    assert features.shape == (4, 8)


def test_later_commands_add_runs_and_reuse_finished_ones(bench):
    (first,) = bench("--method tent")
    moved = shutil.copy(bench.folder / "data.npz", bench.folder / "moved.npz")
    runs = bench(f"--method tent+none,eata --seeds 0,1 --data {moved} --source-data {moved}")
    assert len(runs) == len(bench.table()) == 4
    assert first in runs


def test_other_data_and_weights_are_other_runs(bench):
    bench("--method bn")
    bench(f"--method bn --model {bench.folder}/net.py:other")
    bench.write_data(seed=1)
    assert len(bench("--method bn")) == 3
    for table in ("summary", "domains"):
        assert len({(row["model"], row["data"]) for row in bench.table(table)}) == 3


def test_a_listed_image_that_changes_makes_another_run(bench):
    (bench.folder / "list.csv").write_text("file,label\na.png,0\nb.png,1\n")
    Image.new("RGB", (32, 32), "red").save(bench.folder / "a.png")
    arguments = f"bench --data {bench.folder}/list.csv --model {bench.folder}/net.py:make --stream as-is"
    for colour in ("blue", "blue", "green"):
        Image.new("RGB", (32, 32), colour).save(bench.folder / "b.png")
        app(f"{arguments} --method source --output {bench.folder}/out".split(), standalone_mode=False)
    assert [(run.generated, run.detection) for run in bench.runs()] == [(False, None)] * 2


def test_a_preset_runs_with_its_settings_overridden(bench):
    runs = bench(
        "--preset abr-table1 --stream continual --method eata,rdumb --seeds 1 --scale 0.01 --images-per-domain 3200"
    )
    assert [(run.score.images, run.method_options) for run in runs] == [
        (96, {"precision": "float32", "source_data": "stream"}),
        (96, {"precision": "float32", "every": 10}),
    ]
    assert resets(runs[1]) == [10]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ("--method bn,eata", OptionError, "eata.*source"),
        ("--method bn,tent+periodic --option every=0", OptionError, "every"),
        ("--method bn,tent --optimizer sgd --lr -1", OptionError, "learning rate"),
        ("--method bn,tent+oracle --stream continual,ccc", OptionError, "oracle needs domain boundaries"),
        ("--method bn --severity 5,6", OptionError, "everity"),
        ("--method bn --data nowhere.npz", InputError, "nowhere.npz"),
    ],
)
def test_nothing_runs_if_any_job_is_invalid(bench, arguments, error, message):
    with pytest.raises(error, match=message):
        bench(arguments)
    assert not (bench.folder / "out").exists()


PLUGIN = """
import staysharp

def gentle(rate=0.01):
    return staysharp.METHODS["tent"](lr=rate)

def thirds():
    return staysharp.resets.Periodic(every=3)
"""


def test_methods_and_resets_from_a_users_file(bench):
    (bench.folder / "=mine.py").write_text(PLUGIN)
    runs = bench(
        f"--method {bench.folder}/=mine.py:gentle+{bench.folder}/=mine.py:thirds --option rate=0.1,1"
    )
    assert sorted(run.method_options["rate"] for run in runs) == [0.1, 1]
    assert resets(runs[0]) == [3, 6, 9, 12]
    assert bench.table()[0]["method"] == "'=mine.py:gentle"


def test_a_failing_job_leaves_the_others(bench, monkeypatch, capsys):
    real = runner._step

    def faulty(adapter, batch, images, progress, *rest, **options):
        if adapter.reset_name == "dss" and progress.batches == 5:
            raise RuntimeError("out of luck")
        real(adapter, batch, images, progress, *rest, **options)

    monkeypatch.setattr(runner, "_step", faulty)
    with pytest.raises(StaysharpError, match="1 of 3 jobs failed"):
        bench("--method bn,tent+dss,tent")
    assert "RuntimeError: out of luck" in capsys.readouterr().err
    assert [(row["method"], row["reset"]) for row in bench.table()] == [("bn", "none"), ("tent", "none")]
    assert len(unfinished_runs(bench.folder / "out")) == 1


@pytest.mark.parametrize("name", ["summary.csv", "classes.csv"])
def test_other_results_are_not_overwritten(bench, name):
    (bench.folder / "out").mkdir()
    (bench.folder / "out" / name).write_text("mine")
    with pytest.raises(StateError, match="not written by staysharp"):
        bench("--method bn")
    assert (bench.folder / "out" / name).read_text() == "mine"


def test_damaged_and_newer_results_are_refused(bench):
    (run,) = bench("--method bn")
    trace, record = run.folder / "trace.jsonl", run.folder / "run.json"
    trace.write_text(trace.read_text().partition("\n")[2])
    with pytest.raises(StateError, match="11 of 12"):
        list(run.trace())
    (run.folder / "predictions.bin").write_bytes(bytes(95 * 6))
    with pytest.raises(StateError, match="should hold 96 predictions"):
        run.predictions()
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 4}))
    with pytest.raises(StateError, match="newer format"):
        read_runs(bench.folder / "out")
