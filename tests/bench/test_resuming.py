import multiprocessing
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from staysharp import Adapter
from staysharp.bench.results import unfinished_runs
from staysharp.errors import StaysharpError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends SIGKILL")

SHORT = "--method eta+abr --lr 0.05 --option interval=5 --images-per-domain 120"
LONG = f"{SHORT} --images-per-domain 400"
OFTEN = "--checkpoint-seconds 0.02"


def outcome(runs):
    """Everything in the runs that does not depend on the clock or the process."""
    blank = {"folder": None, "adapter_seconds": 0, "total_seconds": 0, "peak_memory_mb": 0}
    return [
        (replace(run, **blank), list(run.trace()), run.features()[1].tobytes(), run.predictions().tobytes())
        for run in runs
    ]


def start(bench, arguments):
    process = multiprocessing.get_context("fork").Process(target=bench, args=(arguments,))
    process.start()
    return process


def wait_for(condition, alive):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert alive()
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


def checkpoints(bench):
    return list(bench.folder.glob("out/runs/*/checkpoint.safetensors"))


def overwrite_first_domain(folder, old, new):
    """A mark in the trace's first row, which is lost if the run starts again from the beginning."""
    with (folder / "trace.jsonl").open("rb+") as trace:
        trace.seek(trace.readline().index(old))
        trace.write(new)


def test_killed_again_and_again_it_ends_as_if_unbroken(bench):
    unbroken = bench(LONG, output="unbroken")
    assert unbroken[0].resets
    size = (unbroken[0].folder / "trace.jsonl").stat().st_size
    folder = bench.folder / "out/runs" / unbroken[0].folder.name
    trace, moments = folder / "trace.jsonl", random.Random(0)
    for share in (0, 0.1, 0.25, 0.4, 0.55):
        process = start(bench, f"{LONG} {OFTEN}")
        wait_for(
            lambda least=share * size: trace.exists() and trace.stat().st_size >= least, process.is_alive
        )
        time.sleep(moments.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -9
        assert (bench.runs(), bench.table()) == ([], [])
    with trace.open("ab") as file:
        file.write(b'{"batch":99,"dom')
    with (folder / "predictions.bin").open("ab") as file:
        file.write(b"torn")
    overwrite_first_domain(folder, b"gaussian", b"GAUSSIAN")
    resumed = bench(LONG)
    overwrite_first_domain(folder, b"GAUSSIAN", b"gaussian")
    assert outcome(resumed) == outcome(unbroken)
    assert sorted(path.name for path in folder.iterdir() if path.name != ".lock") == [
        *("features.f32", "predictions.bin", "run.json", "trace.jsonl")
    ]


def test_a_damaged_checkpoint_is_reported_and_kept(bench, capsys):
    process = start(bench, f"{LONG} {OFTEN}")
    (checkpoint,) = wait_for(lambda: checkpoints(bench), process.is_alive)
    process.kill()
    process.join()
    checkpoint.write_bytes(b"damaged")
    with pytest.raises(StaysharpError, match="1 of 1 jobs failed"):
        bench(LONG)
    assert f"delete {checkpoint.parent}" in capsys.readouterr().err
    assert checkpoint.read_bytes() == b"damaged"


def test_two_commands_share_a_directory(bench):
    alone = bench(f"{SHORT} --seeds 0,1,2", output="alone")
    processes = [start(bench, f"{SHORT} {OFTEN} --seeds {seeds}") for seeds in ("0,1", "0,2,1")]
    for process in processes:
        process.join()
        assert process.exitcode == 0
    assert outcome(bench.runs()) == outcome(alone)
    assert len(bench.table()) == 3


def test_ray_is_not_imported_unless_asked_for(bench):
    def run():
        sys.modules["ray"] = None  # makes importing it an error
        bench("--method bn")

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_checkpoints_do_not_grow(bench, monkeypatch):
    sizes, save = [], Adapter.save

    def measured(adapter, path, **options):
        save(adapter, path, **options)
        sizes.append(path.stat().st_size)

    monkeypatch.setattr(Adapter, "save", measured)
    stream = (
        "--stream recurring --option laps=30 --corruptions contrast --images-per-domain 480 --batch-size 160"
    )
    bench(f"--method tent {stream} --checkpoint-seconds 1e-9")
    assert len(sizes) == 90
    filled = max(sizes[:65])  # the monitor's windows are full after 10,000 images
    assert max(sizes) - filled < 300  # numbers gain digits; one row of the trace takes about 200 bytes


def test_a_lost_ray_workers_job_resumes_from_its_checkpoint(bench):
    pytest.importorskip("ray")
    psutil = pytest.importorskip("psutil")
    unbroken = bench(LONG, output="unbroken")
    arguments = bench.arguments(f"{LONG} --checkpoint-seconds 0.001 --workers 1")
    command = [sys.executable, "-m", "staysharp", *arguments]

    settings = {"OMP_NUM_THREADS": "1", "RAY_worker_niceness": "0"}  # at its usual 15, other tests starve it
    with subprocess.Popen(command, env=os.environ | settings) as driver:

        def alive():
            return driver.poll() is None

        def descendants(word):
            found = []
            for child in psutil.Process(driver.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    found += [child] if word in " ".join(child.cmdline()) else []
            return found

        try:
            (worker,) = wait_for(lambda: descendants("ray::_work") or time.sleep(0.05), alive)
            folder = wait_for(lambda: checkpoints(bench), alive)[0].parent
            overwrite_first_domain(folder, b"gaussian", b"GAUSSIAN")
            worker.kill()
            assert unfinished_runs(bench.folder / "out") == [folder.name]
            assert descendants("raylet")
            assert not descendants("dashboard.py")
            assert driver.wait(300) == 0
        finally:
            driver.kill()
    overwrite_first_domain(folder, b"GAUSSIAN", b"gaussian")
    assert outcome(bench.runs()) == outcome(unbroken)
