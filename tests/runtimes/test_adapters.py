"""An adapter on a compiled runtime keeps the promises of one on PyTorch."""

import copy
import pickle
from functools import partial

import pytest
import torch
from nets import Deep, adapt, batches, make, run, two_kinds

from staysharp.errors import ModelError, OptionError

STREAM = batches(6, 32, shift=1.0)
close = partial(torch.testing.assert_close, atol=0.02, rtol=1e-3)
each_runtime = pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])


@each_runtime
@pytest.mark.parametrize(
    ("method", "stream"), [("auto", STREAM), ("auto", two_kinds(6)), ("lame", STREAM), ("t3a", STREAM)]
)
def test_it_answers_as_on_pytorch(method, stream, runtime):
    expected = run(adapt(method, make(Deep)), stream)
    assert (expected - run(make(Deep), stream)).abs().max() > 0.2
    close(run(adapt(method, make(Deep), runtime=runtime), stream), expected)


@each_runtime
def test_copies_exports_and_state_files_go_on_from_the_same_place(runtime, tmp_path):
    adapter = adapt("auto", make(Deep), runtime=runtime)
    run(adapter, STREAM[:4])
    adapter.save(tmp_path / "state")
    loaded, on_pytorch = adapt("auto", make(Deep), runtime=runtime), adapt("auto", make(Deep))
    for each in (loaded, on_pytorch):
        each.load(tmp_path / "state")
    twins = [
        loaded,
        copy.deepcopy(adapter),
        pickle.loads(pickle.dumps(adapter)),
        copy.deepcopy(adapter).cpu(),
    ]
    close(adapter.export()(STREAM[4]), adapter.predict(STREAM[4]))
    with pytest.raises(ModelError, match="float64"):
        adapter.double()
    expected = run(adapter, STREAM[4:])
    close(run(on_pytorch, STREAM[4:]), expected)
    for twin in twins:
        assert torch.equal(run(twin, STREAM[4:]), expected)
        assert twin._engine.network.runtime == runtime


@pytest.mark.parametrize("method", ["bn", "tent", "cotta", "neo", "pea"])
def test_a_method_that_predicts_in_pytorch_is_refused_by_name(method):
    with pytest.raises(OptionError, match=f"'{method}' changes the network as it predicts"):
        adapt(method, runtime="openvino")
