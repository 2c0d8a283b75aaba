"""Normalizes and formats class and file names, which may contain any character."""

import re
import unicodedata
from collections.abc import Sequence

# Control codes, line breaks, bidirectional overrides, and surrogates from undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def normalize_name(label: object) -> str:
    """Returns the NFC form, because macOS stores file names with decomposed accents."""
    return unicodedata.normalize("NFC", str(label))


def escape_unprintable(name: object) -> str:
    """Returns `name` on one line, with terminal control characters escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(name))


def format_first_items(items: Sequence[object], limit: int = 10) -> str:
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(escape_unprintable, items[:limit])) + suffix
