"""Recognizes a directory whose subdirectories are dataset splits rather than classes.

Splits repeat the same class directories. So do classes that are all grouped in the same way
(cat/indoor, dog/indoor, ...), so names are used to resolve what the structure leaves ambiguous.
"""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .names import normalize_name

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TRAINING_WORD = re.compile(r"train(ing)?(set|data)?")
_VALIDATION_WORD = re.compile(r"(val|valid|validate|validation|dev)(set|data)?")
_TEST_WORD = re.compile(r"(test|testing|eval|evaluation|holdout)(set|data)?")
# Dates and numbered acquisition groups subdivide a class.
_GROUP_NAME = re.compile(
    r"(19|20)\d\d([-_. ]?\d\d){0,2}|(batch|part|shard|session|day|run|cam|camera)[-_ ]?\d+"
)
_MIN_TRAINING_SIZE_RATIO = 2
_MAX_SPLIT_COUNT = 5


class SplitDirectory(NamedTuple):
    name: str
    path: Path  # The directory that contains the classes, below any wrapper directories.
    class_names: frozenset[str]  # Empty if the images are not in subdirectories.
    image_count: int


def _describe_directory(directory: Path, image_paths: Sequence[Path]) -> SplitDirectory:
    relative_parts = [path.parts[len(directory.parts) :] for path in image_paths]
    class_root = directory
    while True:
        counts = collections.Counter(parts[0] for parts in relative_parts if len(parts) > 1)
        # Archives often add one level, as in seg_train/seg_train/CLASS.
        if len(counts) != 1 or min(map(len, relative_parts)) <= 2:
            break
        class_root /= next(iter(counts))
        relative_parts = [parts[1:] for parts in relative_parts]
    is_nested = counts.total() > len(image_paths) / 2
    class_names = frozenset(normalize_name(name).lower() for name in counts if is_nested)
    return SplitDirectory(directory.name, class_root, class_names, len(image_paths))


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word.lower()) for word in _WORD.findall(name))


def _find_named(
    directories: Sequence[SplitDirectory], *patterns: re.Pattern[str]
) -> SplitDirectory | None:
    matches = (
        each for pattern in patterns for each in directories if _has_word(each.name, pattern)
    )
    return next(matches, None)


def _has_split_names(directories: Sequence[SplitDirectory]) -> bool:
    training = _find_named(directories, _TRAINING_WORD)
    if training is None:
        return False
    others = [each for each in directories if each is not training]
    # Without a held-out sibling, "train" is a class name, as it is next to "bus".
    if not others:
        return bool(training.class_names)
    held_out = _find_named(others, _VALIDATION_WORD, _TEST_WORD)
    if held_out is None:
        return False
    # Among many classes, "bullet train" and "test tube" are not splits.
    are_single_words = training.name.isalpha() and held_out.name.isalpha()
    return are_single_words or len(directories) <= 3 or len(training.class_names) > 1


def _contains_splits(directory: SplitDirectory) -> bool:
    return _has_split_names(
        [directory._replace(name=name, class_names=frozenset()) for name in directory.class_names]
    )


def _outnumber_their_groups(directories: Sequence[SplitDirectory], group_count: int) -> bool:
    """Whether these are many classes with a few groups each, as in CLASS/front and CLASS/side."""
    stems = {re.sub(r"\d+", "", each.name) for each in directories}  # fold1, fold2, ... have one.
    return len(stems) > max(_MAX_SPLIT_COUNT, group_count) and not any(
        map(_contains_splits, directories)
    )


def _has_repeated_classes(directories: Sequence[SplitDirectory]) -> bool:
    class_names = max((each.class_names for each in directories), key=len)
    if len(class_names) < 2 or all(map(_GROUP_NAME.fullmatch, class_names)):
        return False
    if _outnumber_their_groups(directories, len(class_names)):
        return False
    # A held-out split may lack some classes, and a test split may have no labels.
    match_count = sum(
        len(each.class_names & class_names) > len(each.class_names) / 2 for each in directories
    )
    return match_count >= 2 and match_count > len(directories) / 2


def find_splits(images_by_directory: Mapping[Path, Sequence[Path]]) -> list[SplitDirectory]:
    """Returns these sibling directories, largest first, if they are splits, and otherwise []."""
    directories = [_describe_directory(*item) for item in images_by_directory.items() if item[1]]
    if not directories or not (_has_split_names(directories) or _has_repeated_classes(directories)):
        return []
    return sorted(directories, key=lambda each: -each.image_count)


def select_splits(splits: Sequence[SplitDirectory]) -> tuple[Path, Path | None] | None:
    """Returns the training and the validation directory, or None if the roles are ambiguous."""
    # In CLASS/train and CLASS/test, the subdirectories are the splits.
    labelled = [split for split in splits if split.class_names and not _contains_splits(split)]
    training = _find_named(labelled, _TRAINING_WORD)
    if training is None:
        if len(labelled) not in (2, 3):
            return None
        training, second_largest = labelled[:2]
        if training.image_count < _MIN_TRAINING_SIZE_RATIO * second_largest.image_count:
            return None
    others = [split for split in labelled if split is not training]
    validation = _find_named(others, _VALIDATION_WORD, _TEST_WORD) or next(iter(others), None)
    return training.path, validation.path if validation else None
