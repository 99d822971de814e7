"""Adapt, then hand what was learned to ONNX Runtime: python examples/export_onnx.py"""

import torch
from own_module import prepare, show

import staysharp
from staysharp.runtimes import onnx_runtime

model, images, labels = prepare()
adapter = staysharp.adapt(model)
for batch in images.split(64):
    adapter(batch)

adapted = adapter.export()  # an ordinary module, which learns no further
any_batch_size = ({0: torch.export.Dim("batch")},)
program = torch.onnx.export(adapted, (images[:2],), input_names=["images"], dynamic_shapes=any_batch_size)
program.save("adapted.onnx")

onnxruntime = onnx_runtime.load()  # the package, with its telemetry off
session = onnxruntime.InferenceSession("adapted.onnx", providers=["CPUExecutionProvider"])
logits = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
torch.testing.assert_close(logits, adapted(images), atol=1e-4, rtol=1e-4)
show("Adapted", logits, labels)
show("Frozen", model(images), labels)
