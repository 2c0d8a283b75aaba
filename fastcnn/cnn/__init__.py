"""The high-level API: train, evaluate, save and use a network."""

from .metrics import Epoch, History, Score
from .model import CNN, load
from .report import Confusion, Report
from .serialization import ModelFileError

__all__ = ["CNN", "Confusion", "Epoch", "History", "ModelFileError", "Report", "Score", "load"]
