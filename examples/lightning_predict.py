"""An adapter in Lightning's `predict_step`: python examples/lightning_predict.py"""

import lightning
import torch
from own_module import prepare, show
from torch.utils.data import DataLoader

import staysharp


class Adapting(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.adapter = staysharp.adapt(model)  # a submodule, so the trainer moves it to the device

    def predict_step(self, images):
        return self.adapter(images)  # it learns even under the trainer's inference mode


model, images, labels = prepare()
trainer = lightning.Trainer(devices=1, logger=False, enable_progress_bar=False)
show("Adapted", torch.cat(trainer.predict(Adapting(model), DataLoader(images, batch_size=64))), labels)
show("Frozen", model(images), labels)
