import io
import sys
from pathlib import Path

import pytest
from run_kit import COMMON, PLUGIN, paint

import staysharp
from staysharp import cli


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `staysharp` in a folder with 12 frames, and returns what it printed if it exits as expected."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(staysharp, "tune_process", lambda: None)
    Path("mine.py").write_text(PLUGIN)
    for index in range(12):
        paint(f"in/frame_{index}.png", index % 3, index)

    def command(arguments, status=0, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        monkeypatch.setattr(sys, "argv", f"staysharp {arguments}".split())
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return command


@pytest.fixture
def run(command):
    def run(arguments="", folder="in", status=0, stdin=b""):
        out, err = command(f"run {folder} {COMMON} {arguments}", status, stdin)
        return err if status else " ".join(out.split())

    return run


@pytest.fixture
def audit(command):
    def audit(arguments, predictions="predictions.csv", status=0):
        out, err = command(f"audit {predictions} --device cpu {arguments}", status)
        return err if status else " ".join(out.split())

    return audit
