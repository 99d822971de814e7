"""The CIFAR networks. Layer names follow the published checkpoints, so that those load as they are."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.functional import relu


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, groups=groups, bias=False)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module | None:
    if inputs == outputs:
        return None
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


def _stage(
    block: Callable[[int, int, int], nn.Module], count: int, inputs: int, outputs: int, stride: int
) -> nn.Sequential:
    first = block(inputs, outputs, stride)
    return nn.Sequential(first, *(block(outputs, outputs, 1) for _ in range(count - 1)))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))
        return relu(branch + (x if self.downsample is None else self.downsample(x)))


class ResNet(nn.Module):
    """He et al., 2016, with projection shortcuts. `depth` is 6n + 2."""

    def __init__(self, depth: int, classes: int) -> None:
        super().__init__()
        blocks = (depth - 2) // 6
        self.conv1 = _conv(3, 16, 3)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(BasicBlock, blocks, 16, 16, 1)
        self.layer2 = _stage(BasicBlock, blocks, 16, 32, 2)
        self.layer3 = _stage(BasicBlock, blocks, 32, 64, 2)
        self.fc = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.bn1(self.conv1(x)))
        return self.fc(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs, 3)
        self.convShortcut = None if inputs == outputs else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        active = relu(self.bn1(x))
        branch = self.conv2(relu(self.bn2(self.conv1(active))))
        return branch + (x if self.convShortcut is None else self.convShortcut(active))


class WideResNet28(nn.Module):
    """WRN-28-10 of Zagoruyko and Komodakis, 2016."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1 = _conv(3, 16, 3)
        self.block1 = nn.Sequential(OrderedDict(layer=_stage(WideBlock, 4, 16, 160, 1)))
        self.block2 = nn.Sequential(OrderedDict(layer=_stage(WideBlock, 4, 160, 320, 2)))
        self.block3 = nn.Sequential(OrderedDict(layer=_stage(WideBlock, 4, 320, 640, 2)))
        self.bn1 = nn.BatchNorm2d(640)
        self.fc = nn.Linear(640, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(relu(self.bn1(x)).mean((2, 3)))


class GroupedBottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        inner = outputs // 2
        self.conv_reduce = _conv(inputs, inner, 1)
        self.bn_reduce = nn.BatchNorm2d(inner)
        self.conv_conv = _conv(inner, inner, 3, stride, groups=4)
        self.bn = nn.BatchNorm2d(inner)
        self.conv_expand = _conv(inner, outputs, 1)
        self.bn_expand = nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = relu(self.bn_reduce(self.conv_reduce(x)))
        branch = self.bn_expand(self.conv_expand(relu(self.bn(self.conv_conv(branch)))))
        return relu(branch + (x if self.downsample is None else self.downsample(x)))


class ResNeXt29(nn.Module):
    """ResNeXt-29 (4 × 32d) of Xie et al., 2017."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv_1_3x3 = _conv(3, 64, 3)
        self.bn_1 = nn.BatchNorm2d(64)
        self.stage_1 = _stage(GroupedBottleneck, 3, 64, 256, 1)
        self.stage_2 = _stage(GroupedBottleneck, 3, 256, 512, 2)
        self.stage_3 = _stage(GroupedBottleneck, 3, 512, 1024, 2)
        self.classifier = nn.Linear(1024, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.bn_1(self.conv_1_3x3(x)))
        return self.classifier(self.stage_3(self.stage_2(self.stage_1(x))).mean((2, 3)))
