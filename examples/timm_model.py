"""A timm model on a folder of JPEG files: python examples/timm_model.py FOLDER"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image

import staysharp

BATCH_SIZE = 64

model = timm.create_model("resnet18.tv_in1k", pretrained=True)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
names = timm.data.ImageNetInfo().label_descriptions()
adapter = staysharp.adapt(model)

files = sorted(Path(sys.argv[1]).glob("*.jpg"))
for start in range(0, len(files), BATCH_SIZE):
    batch = files[start : start + BATCH_SIZE]
    logits = adapter(torch.stack([transform(Image.open(file).convert("RGB")) for file in batch]))
    for file, index in zip(batch, logits.argmax(1).tolist(), strict=True):
        print(f"{file.name}: {names[index]}")
