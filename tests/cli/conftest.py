import io
import sys
from pathlib import Path

import pytest
from run_kit import COMMON, PLUGIN, paint

import staysharp
from staysharp import cli


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with 12 frames, and returns its output if it exits as expected."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(staysharp, "tune_process", lambda: None)
    Path("mine.py").write_text(PLUGIN)
    for index in range(12):
        paint(f"in/frame_{index}.png", index % 3, index)

    def run(arguments="", folder="in", status=0, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        monkeypatch.setattr(sys, "argv", f"staysharp run {folder} {COMMON} {arguments}".split())
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status else " ".join(out.split())

    return run
