"""Reads image datasets, and augments batches."""

from .augment import Augment
from .directories import Folder, folder, image_files
from .download import load, sample
from .errors import DataError
from .idx import Dataset, Split, idx_folder, read_idx
from .images import read_image

__all__ = [
    "Augment",
    "DataError",
    "Dataset",
    "Folder",
    "Split",
    "folder",
    "idx_folder",
    "image_files",
    "load",
    "read_idx",
    "read_image",
    "sample",
]
