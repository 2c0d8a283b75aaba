"""Speeds up models that were not written for fastcnn.

`model` decides for each call of a module whether to capture it or to descend to its children.
`cache` holds the graphs that TorchDynamo captured, and `allow_list` defines their contents.
`rewrite` turns a graph into fastcnn's ops, and `explanation` reports the outcome.
`freeze` runs a `snapshot` of a model the same way, with its weights as constants.
"""

from .explanation import explain
from .freeze import FrozenModule, freeze
from .model import accelerate, restore

__all__ = ["FrozenModule", "accelerate", "explain", "freeze", "restore"]
