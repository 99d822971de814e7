"""The predictor on PyTorch."""

from staysharp.model.network import Network

predict = Network.predict
