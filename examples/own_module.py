"""Your own module, on input that has drifted since training: python examples/own_module.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import staysharp


class DigitNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.conv2, self.norm2 = nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32)
        self.classifier = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images):
        hidden = self.norm1(self.conv1(images)).relu()
        return self.classifier(self.norm2(self.conv2(hidden)).relu().flatten(1))


def prepare():
    """A model trained on half of the digits, and the other half in dim light, with its labels."""
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    model = DigitNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for rows in 2 * torch.randint(len(images) // 2, (100, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    dim = 0.2 * images[1::2] + 0.02 * torch.randn_like(images[1::2])
    return model.eval(), dim, labels[1::2]


def show(name, logits, labels):
    print(f"{name}: {(logits.argmax(1) == labels).float().mean():.1%}")


if __name__ == "__main__":
    model, images, labels = prepare()
    adapter = staysharp.adapt(model)
    show("Adapted", torch.cat([adapter(batch) for batch in images.split(64)]), labels)
    show("Frozen", model(images), labels)  # the model itself has not changed
