"""Decodes images with more than 8 bits per sample, which Pillow truncates or does not open.

tifffile and imagecodecs are imported on first use, because most programs never need them.
"""

import math
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from .image_metadata import check_image_size, read_orientation
from .pixel_range import PixelRange

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG2000_SIGNATURE = b"\xff\x4f\xff\x51"  # The markers SOC and SIZ.
_JPEG2000_BIT_DEPTH_OFFSET = 42  # Of the first component's Ssiz field, from the signature.
_MAX_MAGNITUDE = 1e30  # Larger values are no-data markers, such as the lowest float32.


class DeepImage(NamedTuple):
    pixels: np.ndarray  # (C, H, W), as stored: grey, RGB, or four bands.
    alpha: np.ndarray | None  # (H, W), float32 in [0, 1].
    declared_range: PixelRange | None  # None if the file does not declare which value is white.
    orientation: int  # The EXIF value.


def get_integer_range(bit_depth: int, is_signed: bool) -> PixelRange:
    minimum = -(2 ** (bit_depth - 1)) if is_signed else 0
    return PixelRange(minimum, minimum + 2**bit_depth - 1)


def _make_deep_image(
    samples: np.ndarray, has_alpha: bool, nominal_range: PixelRange | None, orientation: int
) -> DeepImage:
    """`samples` is (H, W) or (H, W, C), and `nominal_range` is that of the file's bit depth."""
    pixels, alpha = np.atleast_3d(samples).transpose(2, 0, 1), None
    if pixels.dtype.kind == "f":
        minimum, maximum = float(pixels.min()), float(pixels.max())
        if not -_MAX_MAGNITUDE < minimum <= maximum < _MAX_MAGNITUDE:
            raise ValueError(
                f"its pixels run from {minimum:g} to {maximum:g}: replace NaN, infinite and "
                "no-data values with valid pixel values"
            )
    if has_alpha:
        opaque = 1 if nominal_range is None else nominal_range.maximum
        pixels, alpha = pixels[:-1], (pixels[-1].astype(np.float32) / opaque).clip(0, 1)
    is_declared = nominal_range is not None and nominal_range.span < 2**16 - 1
    return DeepImage(pixels, alpha, nominal_range if is_declared else None, orientation)


def has_tiff_signature(file: BinaryIO) -> bool:
    file.seek(0)
    return file.read(4) in _TIFF_SIGNATURES


def decode_deep_tiff(file: BinaryIO) -> DeepImage | None:
    """Returns None for unsigned samples of up to 8 bits and for colour spaces that need Pillow."""
    import tifffile
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        is_rgb = page.photometric == PHOTOMETRIC.RGB
        is_grey = page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
        if not (is_rgb or is_grey) or page.dtype is None or page.dtype in (np.bool_, np.uint8):
            return None
        if page.dtype.kind not in "uif":
            raise ValueError(f"its samples are {page.dtype}, not integers or floats")
        alpha_type = page.extrasamples[-1] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED
        has_alpha = alpha_type != EXTRASAMPLE.UNSPECIFIED
        band_count = page.samplesperpixel - has_alpha
        if band_count not in (1, 3, 4) or page.imagedepth != 1:
            raise ValueError(
                f"it has {band_count * page.imagedepth} bands, not 1, 3 or 4: "
                "read it with tifffile and pass an array"
            )
        check_image_size(page.imagelength, page.imagewidth)
        samples = page.asarray(maxworkers=1)
        orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
    if page.axes.startswith("S"):
        samples = samples.transpose(1, 2, 0)
    nominal_range = None
    if samples.dtype.kind != "f":
        nominal_range = get_integer_range(page.bitspersample, samples.dtype.kind == "i")
    image = _make_deep_image(samples, has_alpha, nominal_range, orientation)
    if alpha_type == EXTRASAMPLE.ASSOCALPHA and image.alpha is not None:
        unpremultiplied = image.pixels / np.where(image.alpha > 0, image.alpha, 1)
        if nominal_range is not None:
            unpremultiplied = unpremultiplied.round().clip(None, nominal_range.maximum)
        image = image._replace(pixels=unpremultiplied.astype(samples.dtype))
    # tifffile reports MINISWHITE if the tag is absent.
    if page.tags.valueof(ExifTags.Base.PhotometricInterpretation) == PHOTOMETRIC.MINISWHITE:
        total = 1 if nominal_range is None else int(nominal_range.minimum + nominal_range.maximum)
        image = image._replace(pixels=total - image.pixels)
    return image


def decode_deep_file(image: ImageFile.ImageFile, file: BinaryIO) -> DeepImage | None:
    """Decodes the file whose header Pillow has read as `image`, or returns None if it is 8-bit."""
    if image.format == "PNG" and image.mode in ("RGB", "RGBA"):
        return _decode_deep_png(image, file)
    if image.format == "PPM" and image.mode in ("I", "RGB"):
        return _decode_deep_netpbm(image, file)
    if image.format == "JPEG2000" and image.mode in ("I;16", "LA", "RGB", "RGBA"):
        return _decode_deep_jpeg2000(file)
    return convert_deep_mode(image)


def convert_deep_mode(image: Image.Image) -> DeepImage | None:
    """Returns the pixels of a Pillow image in mode "I;16", "I" or "F", and None for other modes."""
    if image.mode[0] not in "IF":
        return None
    samples = np.asarray(image)
    deep_image = _make_deep_image(samples, False, None, read_orientation(image))
    if "transparency" not in image.info:
        return deep_image
    return deep_image._replace(alpha=(samples != image.info["transparency"]).astype(np.float32))


def _decode_deep_png(image: Image.Image, file: BinaryIO) -> DeepImage | None:
    file.seek(_PNG_BIT_DEPTH_OFFSET)
    if file.read(1) != bytes([16]):
        return None
    import imagecodecs

    file.seek(0)
    samples = imagecodecs.png_decode(file.read())
    has_alpha = samples.shape[2] in (2, 4)
    return _make_deep_image(
        samples, has_alpha, get_integer_range(16, False), read_orientation(image)
    )


def _decode_deep_netpbm(image: ImageFile.ImageFile, file: BinaryIO) -> DeepImage | None:
    decoder_name, _, data_offset, decoder_arguments = image.tile[0]
    if isinstance(decoder_arguments, tuple):
        max_value = decoder_arguments[-1]
    else:  # Pillow records no maxval for full-range binary files.
        max_value = 65535 if image.mode == "I" else 255
    if max_value <= 255:
        return None
    shape = (image.height, image.width, len(image.getbands()))
    sample_count = math.prod(shape)
    file.seek(data_offset)
    if decoder_name == "ppm_plain":
        words = (word for line in file for word in line.partition(b"#")[0].split())
        samples = np.fromiter(map(int, words), np.uint16, sample_count)
    else:
        samples = np.frombuffer(file.read(2 * sample_count), ">u2", sample_count)
    return _make_deep_image(samples.reshape(shape), False, PixelRange(0, max_value), 1)


def _decode_deep_jpeg2000(file: BinaryIO) -> DeepImage | None:
    file.seek(0)
    content = file.read()
    field = content[content.index(_JPEG2000_SIGNATURE) + _JPEG2000_BIT_DEPTH_OFFSET]
    bit_depth, is_signed = (field & 0x7F) + 1, bool(field & 0x80)
    if bit_depth <= 8:
        return None
    import imagecodecs

    samples = np.atleast_3d(imagecodecs.jpeg2k_decode(content))
    has_alpha = samples.shape[2] in (2, 4)
    return _make_deep_image(samples, has_alpha, get_integer_range(bit_depth, is_signed), 1)
