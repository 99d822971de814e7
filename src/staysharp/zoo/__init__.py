"""A model, its preprocessing and its class names, from a name or a file."""

from staysharp.zoo.built_in import BUILT_IN
from staysharp.zoo.classifier import Classifier
from staysharp.zoo.loading import load
from staysharp.zoo.preprocessing import Preprocessing

__all__ = ["BUILT_IN", "Classifier", "Preprocessing", "load"]
