"""An image's size limits and EXIF orientation."""

import struct

from PIL import ExifTags, Image

MAX_PIXELS, MAX_SIDE = 170_000_000, 1_000_000

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_oversized(height: int, width: int) -> bool:
    # Pillow also allocates memory per row and per column.
    return height * width > MAX_PIXELS or max(height, width) > MAX_SIDE


def format_size_limits() -> str:
    return f"{MAX_PIXELS:,} pixels, or {MAX_SIDE:,} per side"


def check_image_size(height: int, width: int) -> None:
    if is_oversized(height, width):
        raise ValueError(f"it has more than {format_size_limits()}")


def read_orientation(image: Image.Image) -> int:
    image.load()  # Loading a TIFF applies its orientation and removes the tag.
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # Image viewers also ignore damaged EXIF data.
        return 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the EXIF data, which fails on some cameras' tags."""
    method = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return image if method is None else image.transpose(method)
