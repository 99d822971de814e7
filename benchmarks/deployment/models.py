"""The suite's models, trained from a fixed seed when first asked for, and then cached."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import safetensors.torch
import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from deployment.tasks import CACHE, DEVICE, PACS_CLASSES, TASKS, arrays
from staysharp import zoo
from staysharp.atomic import replacing
from staysharp.zoo.built_in import CIFAR10


def new_head(network, images, labels):
    """A logistic head on the frozen backbone, whose statistics go on describing its first training set."""
    head, features = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1], []
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, x: features.append(x[0])):
        for batch in images.split(64):
            network.eval()(batch)
        fit = LogisticRegression(max_iter=500).fit(torch.cat(features).cpu().numpy(), labels.cpu().numpy())
        for parameter, values in [(head.weight, fit.coef_), (head.bias, fit.intercept_)]:
            values = torch.from_numpy(values)
            parameter.copy_(torch.cat([-values, values]) / 2 if len(values) == 1 else values)


def train(network, images, labels, *, epochs, lr, mirror):
    """Train every weight, and the BatchNorm statistics with them."""
    optimizer = torch.optim.AdamW(network.train().parameters(), lr)
    steps = epochs * math.ceil(len(images) / 32)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).tensor_split(steps // epochs):
            batch = images[rows].flip(3) if mirror and torch.rand(()) < 0.5 else images[rows]
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(batch), labels[rows]).backward()
            optimizer.step()
            schedule.step()


def fine_tune(network, images, labels, *, lr):
    new_head(network, images, labels)
    train(network, images, labels, epochs=2, lr=lr, mirror=True)


def from_timm(name, _data, task):
    size = {"img_size": task.preprocessing.size} if name.startswith("vit") else {}
    return timm.create_model(name, pretrained=True, num_classes=task.classes, **size)


def from_checkpoint(name, data, task):
    network = zoo.load(name, data / "models" / f"{name.replace('-', '_')}.safetensors").module
    if network.fc.out_features != task.classes:
        network.fc = nn.Linear(network.fc.in_features, task.classes)
    return network


def small_cnn(norm, _data, task):
    layers = []
    for inputs, outputs, stride in [(3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, task.classes))


def fit_once(network: nn.Module, path: Path, fit: Callable[[], None]) -> None:
    """Give the network the weights cached at `path`, which `fit` trains if there are none."""
    if not path.exists():
        fit()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            safetensors.torch.save_model(network, str(scratch))
    safetensors.torch.load_model(network, path)


@dataclass(frozen=True)
class Model:
    name: str
    task: str
    family: str
    """"batchnorm", or "layernorm" for transformers, ConvNeXt and GroupNorm."""
    build: Callable
    fit: Callable | None = None

    def load(self, data: Path) -> zoo.Classifier:
        task, path = TASKS[self.task], CACHE / "models" / f"{self.name}.safetensors"
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            network = self.build(data, task).to(DEVICE)
            own = getattr(network, "pretrained_cfg", vars(task.preprocessing))
            preprocessing = replace(task.preprocessing, mean=own["mean"], std=own["std"])

            def fit():
                images, labels = (
                    torch.from_numpy(each).to(DEVICE) for each in arrays(task.pool(data, "source"))
                )
                self.fit(network, preprocessing.normalize(images.permute(0, 3, 1, 2)).contiguous(), labels)

            if self.fit:
                fit_once(network, path, fit)
        names = {"pacs": PACS_CLASSES, "cifar10": CIFAR10.split()}.get(self.task)
        return zoo.Classifier(network.eval(), preprocessing, names, self.name)


RESNET18 = partial(from_timm, "resnet18.tv_in1k")
MOBILENET = partial(from_timm, "mobilenetv3_large_100.ra_in1k")
CONVNEXT = partial(from_timm, "convnext_atto.d2_in1k")
VIT = partial(from_timm, "vit_tiny_patch16_224.augreg_in21k_ft_in1k")
RESNET20 = partial(from_checkpoint, "cifar10-resnet20")
FROM_SCRATCH = partial(train, epochs=4, lr=1e-2, mirror=False)
MODELS = {
    model.name: model
    for model in [
        Model("cifar10-resnet20", "cifar10", "batchnorm", RESNET20),
        Model("cifar100-resnet32", "cifar100", "batchnorm", partial(from_checkpoint, "cifar100-resnet32")),
        Model("ships-resnet20-tuned", "ships", "batchnorm", RESNET20, partial(fine_tune, lr=3e-4)),
        Model("frogs-resnet20-head", "frogs", "batchnorm", RESNET20, new_head),
        Model("mnist-cnn", "mnist", "batchnorm", partial(small_cnn, nn.BatchNorm2d), FROM_SCRATCH),
        Model("usps-cnn", "usps", "batchnorm", partial(small_cnn, nn.BatchNorm2d), FROM_SCRATCH),
        Model("pacs-resnet18-head", "pacs", "batchnorm", RESNET18, new_head),
        Model("pacs-resnet18-tuned", "pacs", "batchnorm", RESNET18, partial(fine_tune, lr=1e-4)),
        Model("pacs-mobilenet-head", "pacs", "batchnorm", MOBILENET, new_head),
        Model("pacs-convnext-head", "pacs", "layernorm", CONVNEXT, new_head),
        Model("pacs-vit-tuned", "pacs", "layernorm", VIT, partial(fine_tune, lr=5e-5)),
        Model("imagenet-resnet18", "imagenet", "batchnorm", RESNET18),
        Model("imagenet-convnext", "imagenet", "layernorm", CONVNEXT),
        Model("imagenet-vit", "imagenet", "layernorm", VIT),
    ]
}
