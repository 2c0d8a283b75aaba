"""Directories of images, with one subdirectory per class."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .arrays import Images
from .errors import DataError
from .file_images import FileImages
from .images import FilePath, Size, has_image_header, make_image_shape
from .memory import get_memory_limit
from .names import escape_unprintable, format_first_items, normalize_name
from .preprocessing import Preprocessing
from .splits import find_splits, select_splits

_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "icon\r"}
_SYSTEM_NAMES |= {"system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini"}
# A file with one of these suffixes must decode. Any other file is identified by its header.
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"}
_IMAGE_SUFFIXES |= {".webp", ".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif"}
_UNSUPPORTED_SUFFIXES = {".dcm", ".exr", ".hdr", ".jxl", ".tga", ".psd", ".svg", ".fits", ".nii"}
_UNSUPPORTED_SUFFIXES |= {".cr3", ".raf", ".orf", ".rw2"}
_TEXT_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".aae"}
_DEFAULT_MAX_CACHE_BYTES = 1 << 32


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Folder:
    """Labelled image files. `labels` holds each file's class name."""

    paths: list[Path]
    labels: np.ndarray
    images: Images

    @property
    def classes(self) -> list[str]:
        return np.unique(self.labels).tolist()

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        classes = format_first_items(self.classes)
        return f"<Folder of {len(self):,} images of {self.images.shape[1:]}: {classes}>"

    def get_images(self, shape: tuple[int, ...] | None, preprocessing: Preprocessing) -> Images:
        """Returns the images at a net's input `shape`, scaled by that net's `preprocessing`."""
        if isinstance(self.images, FileImages) and self.images.statistics:
            preprocessing.check_bit_depths(self.images.statistics)
        if shape is not None and shape != self.images.shape[1:]:
            return FileImages(self.paths, shape, preprocessing)
        if isinstance(self.images, FileImages):
            return dataclasses.replace(self.images, preprocessing=preprocessing)
        return self.images


def folder(
    path: FilePath,
    size: Size = 64,
    *,
    channels: int = 3,
    memory: int | None = None,
    nested: bool = False,
) -> Folder:
    """Reads `path`/CLASS/**/IMAGE, and checks that each image decodes.

    Pixels are cached if they fit in `memory` bytes (by default a quarter of the machine's, and at
    most 4 GiB). Otherwise each batch is decoded when it is needed.
    `nested=True` reads the subdirectories of `path` as classes even if they look like splits.
    """
    shape = make_image_shape(size, channels)
    paths, labels = _list_labelled_files(Path(path).expanduser(), nested)
    if memory is None:
        memory = min(_DEFAULT_MAX_CACHE_BYTES, get_memory_limit() // 4)
    images = FileImages(paths, shape, Preprocessing()).preload(memory)
    return Folder(paths, np.array(labels), images)


def find_training_directories(root: Path) -> tuple[Path, Path | None]:
    """Returns the training and validation splits in `root`, or (root, None) if there are none."""
    with warnings.catch_warnings(action="ignore"):  # `folder` reports the skipped files.
        splits = find_splits(_list_images_by_directory(root))
    return select_splits(splits) or (root, None)


def _list_images_by_directory(root: Path) -> dict[Path, list[Path]]:
    return {entry: image_files([entry]) for entry in _list_entries(root) if entry.is_dir()}


def _list_labelled_files(root: Path, nested: bool) -> tuple[list[Path], list[str]]:
    if not root.is_dir():
        _check_symlink(root)
        raise DataError(f"{escape_unprintable(root)} is not a directory")
    classes = _list_images_by_directory(root)
    if not nested and (splits := find_splits(classes)):
        split_names = format_first_items([split.name for split in splits])
        class_names = format_first_items(sorted(splits[0].class_names))
        evidence = f" (they contain {class_names})" if class_names else ""
        raise DataError(
            f"{escape_unprintable(root)} contains {split_names}, which look like splits and not "
            f"classes{evidence}. Read each split separately or, if they are classes, use "
            "data.folder(path, nested=True) or `fastcnn train --nested`"
        )
    empty = [entry for entry, files in classes.items() if not files]
    for file in (file for directory in empty for file in _walk_files(directory, ())):
        if file.suffix.lower() in _UNSUPPORTED_SUFFIXES:  # Skipping it would drop a whole class.
            raise DataError(
                f"{escape_unprintable(file)} is in an unsupported image format, and its class "
                "has no other images: convert them to PNG or TIFF"
            )
    if not any(classes.values()):
        raise DataError(
            f"{escape_unprintable(root)} needs a directory of images per class, and has none"
        )
    unlabelled = [e for e in _list_entries(root) if e.suffix.lower() in _IMAGE_SUFFIXES]
    if unlabelled := [entry for entry in unlabelled if entry not in classes]:
        warnings.warn(
            f"skipped images outside any class directory: {format_first_items(unlabelled)}",
            stacklevel=3,
        )
    if empty:
        warnings.warn(
            f"skipped directories with no images: {format_first_items(empty)}", stacklevel=3
        )
    paths = [path for files in classes.values() for path in files]
    return paths, [normalize_name(entry.name) for entry, files in classes.items() for _ in files]


def image_files(paths: FilePath | Sequence[FilePath]) -> list[Path]:
    """Returns the paths, with each directory replaced by the images anywhere below it."""
    image_paths: list[Path] = []
    for argument in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(os.path.expanduser(argument))
        if not path.is_dir():
            _check_symlink(path)
            image_paths.append(path)
            continue
        files = {file: _is_image(file) for file in _walk_files(path, ())}
        image_paths += [file for file, is_image in files.items() if is_image]
        if skipped := [file for file, is_image in files.items() if not is_image]:
            warnings.warn(
                f"skipped files that are not images: {format_first_items(skipped)}", stacklevel=2
            )
    return image_paths


def _check_symlink(path: Path) -> None:
    """A dangling link may stand for a whole class, such as one on an unmounted drive."""
    if path.is_symlink() and not path.exists():
        raise DataError(
            escape_unprintable(
                f"{path} is a symbolic link to {path.readlink()}, which does not exist"
            )
        )


def _list_entries(directory: Path) -> list[Path]:
    """Omits hidden, system and text files, and sorts identically on every file system."""
    entries = [
        entry
        for entry in directory.iterdir()
        if not entry.name.startswith(".")
        and entry.name.lower() not in _SYSTEM_NAMES
        and (entry.suffix.lower() not in _TEXT_SUFFIXES or entry.is_dir())
    ]
    entries.sort(key=lambda entry: (normalize_name(entry.name), entry.name))
    for entry in entries:
        _check_symlink(entry)
    return entries


def _walk_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):  # A symlink cycle.
        return
    for entry in _list_entries(directory):
        if entry.is_dir():
            yield from _walk_files(entry, (*ancestors, real_path))
        elif entry.is_file():
            yield entry


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES or has_image_header(path)
