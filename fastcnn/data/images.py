"""Opens image files, and converts them to a net's input shape."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile, UnidentifiedImageError
from torch import Tensor

from . import deep_images, image_metadata
from .deep_images import DeepImage
from .errors import DataError
from .image_metadata import apply_orientation, check_image_size, read_orientation
from .names import escape_unprintable
from .pixel_range import (
    BYTE_RANGE,
    UINT16_RANGE,
    UNIT_RANGE,
    PixelRange,
    PixelStatistics,
    describe_declared_range,
    measure_pixels,
)

FilePath = str | os.PathLike[str]
ImageSource = FilePath | Image.Image
Size = int | Sequence[int]  # One value for both sides, or (height, width).

# Pillow also opens formats such as PostScript, by running other programs. HEIF needs a plug-in.
_FORMATS = {"JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF"}
_MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # The same as Pillow's.


class ResizedDeepImage(NamedTuple):
    """A deep image at a net's input size, before a pixel range is applied."""

    pixels: np.ndarray  # (C, H, W), float32, premultiplied by `alpha`.
    alpha: np.ndarray | None  # (H, W), float32 in [0, 1].
    statistics: PixelStatistics  # Measured before resizing.

    def scale_pixels(self, pixel_range: PixelRange, channel_count: int) -> np.ndarray:
        """Returns float32 (channel_count, H, W), with `pixel_range` mapped to [0, 1]."""
        alpha = np.ones_like(self.pixels[0]) if self.alpha is None else self.alpha
        pixels = (self.pixels - pixel_range.minimum * alpha) / pixel_range.span
        if channel_count == 4 and len(pixels) < 4:
            colour = np.broadcast_to(pixels / np.where(alpha > 0, alpha, 1), (3, *alpha.shape))
            return np.concatenate([colour, alpha[None]])
        return np.broadcast_to(pixels + (1 - alpha), (channel_count, *alpha.shape))  # On white.


def is_image_source(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Image.Image)


def make_image_shape(size: Size, channels: int) -> tuple[int, int, int]:
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) for side in sides):
        raise ValueError(f"size must be an integer or (height, width), not {size!r}")
    height, width = map(int, sides)
    if min(height, width) < 1 or image_metadata.is_oversized(height, width):
        raise ValueError(f"size must give 1 to {image_metadata.format_size_limits()}, not {size}")
    if channels not in _MODE_BY_CHANNEL_COUNT:
        raise ValueError(f"channels must be 1, 3 or 4 for image files, not {channels}")
    return channels, height, width


def read_image(
    picture: ImageSource,
    size: Size,
    channels: int = 3,
    *,
    pixel_range: tuple[float, float] | None = None,
) -> Tensor:
    """Reads a file or a Pillow image as uint8 (C, H, W): upright, on white and resized to `size`.

    `pixel_range` gives the values of a deep image that become 0 and 255. It defaults to the range
    of the file's bit depth, and to (0, 1) for floats.
    """
    shape = make_image_shape(size, channels)
    if pixel_range is not None and not (len(pixel_range) == 2 and pixel_range[0] < pixel_range[1]):
        raise ValueError(f"pixel_range must be (minimum, maximum), not {pixel_range!r}")
    explicit_range = None if pixel_range is None else PixelRange(*pixel_range)
    return torch.from_numpy(decode_as_bytes(picture, shape, explicit_range).copy())


def decode_as_bytes(
    source: ImageSource, shape: tuple[int, ...], pixel_range: PixelRange | None = None
) -> np.ndarray:
    with _open_source(source, shape) as image:
        if isinstance(image, DeepImage):
            image = _quantize(image, pixel_range or _get_nominal_range(image))
        return _resize_8_bit(image, shape)


def decode_image(source: ImageSource, shape: tuple[int, ...]) -> np.ndarray | ResizedDeepImage:
    """Returns an 8-bit image as uint8 of `shape`, and a deep image with its full precision."""
    with _open_source(source, shape) as image:
        if isinstance(image, DeepImage):
            return _resize_deep(image, shape, _measure_opened_image(image, source))
        return _resize_8_bit(image, shape)


def measure_image(source: ImageSource) -> PixelStatistics:
    """Reads only the header of an 8-bit image."""
    with _open_source(source) as image:
        return _measure_opened_image(image, source)


def has_image_header(path: FilePath) -> bool:
    with open(path, "rb") as file:
        try:
            return deep_images.has_tiff_signature(file) or bool(_open_with_pillow(file))
        except UnidentifiedImageError:
            return False
        except Exception:  # The signature matches, and decoding will report the error.
            return True


def _open_with_pillow(file: BinaryIO) -> ImageFile.ImageFile:
    """Reads the header. The file's content determines the format, and its name does not."""
    Image.init()
    # Given a path, Pillow would memory-map the file, which corrupts the pixels of a rotated TIFF.
    image = Image.open(file, formats=[name for name in Image.ID if name in _FORMATS])
    check_image_size(image.height, image.width)
    return image


def _open_file(file: BinaryIO) -> Image.Image | DeepImage:
    if deep_images.has_tiff_signature(file) and (image := deep_images.decode_deep_tiff(file)):
        return image
    header = _open_with_pillow(file)
    return deep_images.decode_deep_file(header, file) or header


def _convert_pillow_image(image: Image.Image) -> Image.Image | DeepImage:
    check_image_size(image.height, image.width)
    # Until it is loaded, the image is still equal to its file, which Pillow may decode with loss.
    if getattr(image, "tile", None) and (path := getattr(image, "filename", None)):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            if image.tell() == 0 and isinstance(deep_image := _open_file(file), DeepImage):
                return deep_image
    return deep_images.convert_deep_mode(image) or image


@contextlib.contextmanager
def _open_source(
    source: ImageSource, shape: tuple[int, ...] | None = None
) -> Iterator[Image.Image | DeepImage]:
    """Converts any error, including one raised in the block, to a DataError that names `source`."""
    if not is_image_source(source):
        raise DataError(f"expected a path or a Pillow image, not a {type(source).__name__}")
    try:
        if isinstance(source, Image.Image):
            yield _convert_pillow_image(source)
        else:
            with open(os.path.expanduser(source), "rb") as file:
                image = _open_file(file)
                if shape is not None and isinstance(image, Image.Image):
                    image.draft(None, (4 * max(shape),) * 2)  # JPEG can decode at a reduced size.
                yield image
        return
    except UnidentifiedImageError:
        cause = "it is damaged, or not JPEG, PNG, BMP, GIF, TIFF, WebP, PPM, AVIF or JPEG 2000"
        if str(source).lower().endswith((".heic", ".heif")):
            cause += "; HEIC needs pillow_heif.register_heif_opener()"
    except Image.DecompressionBombError:  # Pillow's own limit, which a program may have changed.
        limit = min(image_metadata.MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or 0))
        cause = f"it has more than {limit:,} pixels"
    except MemoryError:
        cause = "there is not enough memory to decode it"
    except Exception as error:  # The decoders raise errors of many types.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    raise DataError(escape_unprintable(f"cannot read the image {source}: {cause}"))


def _measure_opened_image(image: Image.Image | DeepImage, source: ImageSource) -> PixelStatistics:
    if not isinstance(image, DeepImage):
        return describe_declared_range(str(source), BYTE_RANGE)
    if image.declared_range is not None:
        return describe_declared_range(str(source), image.declared_range)
    has_mask = image.alpha is not None and image.alpha.any()
    visible = image.pixels[:, image.alpha != 0] if has_mask else image.pixels
    return measure_pixels(visible, str(source))


def _get_nominal_range(image: DeepImage) -> PixelRange:
    if image.declared_range is not None:
        return image.declared_range
    dtype, minimum, maximum = image.pixels.dtype, image.pixels.min(), image.pixels.max()
    if dtype.kind != "f" and dtype.itemsize == 2:
        return deep_images.get_integer_range(16, is_signed=dtype.kind == "i")
    # Pillow's 32-bit mode "I" usually holds 16-bit values.
    nominal_range = UNIT_RANGE if dtype.kind == "f" else UINT16_RANGE
    could_be_bytes = dtype.kind != "f" and 0 < maximum <= 255
    if could_be_bytes or minimum < 0 or maximum > nominal_range.maximum:
        raise ValueError(
            f"cannot infer the bit depth of {dtype} pixels from {minimum} to {maximum}: "
            "pass pixel_range=(minimum, maximum) to read_image"
        )
    return nominal_range


def _quantize(image: DeepImage, pixel_range: PixelRange) -> Image.Image:
    def make_band(values: np.ndarray) -> Image.Image:
        return Image.fromarray(np.rint(values.clip(0, 255)).astype(np.uint8))

    offset, factor = float(pixel_range.minimum), 255 / pixel_range.span
    bands = [make_band((plane - offset) * factor) for plane in image.pixels]
    if image.alpha is not None:
        bands = [*bands[:3], make_band(image.alpha * 255)]
    elif len(bands) == 4:  # The fourth band is not alpha.
        bands.pop()
    mode = ("L", "LA", "RGB", "RGBA")[len(bands) - 1]
    return apply_orientation(Image.merge(mode, bands), image.orientation)


def _resize_8_bit(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    channel_count, height, width = shape
    image = apply_orientation(image, read_orientation(image))
    if image.mode == "LAB":  # Pillow converts this mode only to RGB.
        image = image.convert("RGB")
    if image.has_transparency_data and channel_count != 4:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, _convert_mode(image, "RGBA"))
    image = _convert_mode(image, _MODE_BY_CHANNEL_COUNT[channel_count])
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channel_count).transpose(2, 0, 1)


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # `convert` always copies.


def _resize_deep(
    image: DeepImage, shape: tuple[int, ...], statistics: PixelStatistics
) -> ResizedDeepImage:
    channel_count, height, width = shape

    def resize_plane(plane: np.ndarray) -> np.ndarray:
        upright = apply_orientation(Image.fromarray(plane.astype(np.float32)), image.orientation)
        return np.asarray(upright.resize((width, height), Image.Resampling.BILINEAR))

    planes = image.pixels if channel_count == 4 else image.pixels[:3]
    alpha = image.alpha
    pixels = np.stack([resize_plane(plane if alpha is None else plane * alpha) for plane in planes])
    if channel_count == 1 and len(pixels) == 3:
        pixels = np.tensordot(_LUMA_WEIGHTS, pixels, 1)[None]
    return ResizedDeepImage(pixels, None if alpha is None else resize_plane(alpha), statistics)
