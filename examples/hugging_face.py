"""A Hugging Face image classifier on a folder of JPEG files: python examples/hugging_face.py FOLDER"""

import sys
from pathlib import Path

from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import staysharp

NAME, BATCH_SIZE = "microsoft/resnet-50", 64

processor = AutoImageProcessor.from_pretrained(NAME)
model = AutoModelForImageClassification.from_pretrained(NAME)
adapter = staysharp.adapt(model, normalization=(processor.image_mean, processor.image_std))

files = sorted(Path(sys.argv[1]).glob("*.jpg"))
for start in range(0, len(files), BATCH_SIZE):
    batch = files[start : start + BATCH_SIZE]
    inputs = processor([Image.open(file).convert("RGB") for file in batch], return_tensors="pt")
    output = adapter(**inputs)  # called as the model is, and with its kind of output
    for file, index in zip(batch, output.logits.argmax(1).tolist(), strict=True):
        print(f"{file.name}: {model.config.id2label[index]}")
