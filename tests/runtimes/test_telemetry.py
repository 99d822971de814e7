"""Neither runtime's telemetry runs."""

import os
import subprocess
import sys
from pathlib import Path

GUARD = """
import os, sys

def guard(event, _arguments):
    if event.startswith("socket.") and event not in ("socket.__new__", "socket.gethostname"):
        print(event, flush=True)
        raise OSError("blocked")
    if event == "import" and _arguments[0] == "onnxruntime":  # its uploader is native code, which no hook sees
        assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1"

sys.addaudithook(guard)
"""
ADAPT = """
import staysharp
from nets import batches, make

for runtime in ("openvino", "onnxruntime"):
    adapter = staysharp.adapt(make(), gate=False, runtime=runtime)
    for images in batches(2, 64):
        adapter(images)
print([name for name in sys.modules if "openvino" in name and ("telemetry" in name or "ovc" in name)])
"""
WITHOUT_PYTORCH = """
import types
from staysharp.runtimes import layout, onnx_runtime, open_vino

onnx_runtime.load()
openvino = open_vino.load()
sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model="the caller's to use")
print("torch" in sys.modules, openvino.convert_model)
"""


def printed(program, home):
    """Without the variables, such as CI, that would turn telemetry off anyway."""
    folders = dict.fromkeys(["HOME", "USERPROFILE", "LOCALAPPDATA", "TMPDIR"], str(home))
    environment = folders | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    environment |= {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    command = [sys.executable, "-c", GUARD + program]
    return subprocess.check_output(command, cwd=home, env=environment, text=True).strip()


def test_adapting_opens_no_socket_and_leaves_no_file(tmp_path):
    assert printed(ADAPT, tmp_path) == "[]"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_sessions_need_no_pytorch_and_leave_the_converter_to_the_caller(tmp_path):
    assert printed(WITHOUT_PYTORCH, tmp_path) == "False the caller's to use"
