"""Read images, in any format that Pillow reads."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jqsim.errors import Error, cannot_read
from jqsim.formats.arrays import blocks, spool
from jqsim.training import folders
from jqsim.training.config.schema import DataSection
from jqsim.training.data.rows import Origins, RawData, TextLabels

MAX_PIXELS = 2**26


def _open_image(path: Path) -> Image.Image:
    """The image in RGB, turned upright if its EXIF data says that the camera was turned."""
    formats = sorted({*folders.image_formats().values()}, key=Image.ID.index)
    try:
        # Given a path, Pillow maps an uncompressed file into memory, and then turns it wrongly.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as stream,
            Image.open(stream, formats=formats) as file,
        ):
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise Error(f"{path} has more than {MAX_PIXELS:,} pixels, the limit. Make it smaller.") from None
    except (PermissionError, FileNotFoundError) as error:
        raise cannot_read(path, error, "If it is a link, mend it or remove it.") from None
    except UnidentifiedImageError:
        raise Error(f"{path} cannot be read as an image (its format is unknown). Replace it or remove it.") from None
    except (OSError, ValueError, SyntaxError, EOFError, NotImplementedError) as error:
        raise Error(f"{path} cannot be read as an image ({error}). Replace it or remove it.") from None
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise Error(f"{path} has pixels of no fixed range. Save it with 8 bits, or put the data in a .npy.")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < 255:
            raise Error(f"{path} has transparent pixels, so its background is unknown. Save it on a solid background.")
    return image.convert("RGB")


def read(root: Path, files: Sequence[Path], y: TextLabels | None, keys: DataSection, colour: bool | None) -> RawData:
    """The images get three channels or one, as `colour` says. If it is None, they get three if any has colour."""
    height, width = keys.image_size or reversed(_open_image(files[0]).size)
    x = spool((len(files), height, width, 3), np.uint8)
    for row, file in enumerate(files):
        image = _open_image(file)
        if image.size != (width, height) and not keys.image_size:
            raise Error(
                f"{file} is {image.height} x {image.width}, and {files[0]} is {height} x {width}. "
                "Set data.image_size = [height, width] to resize them all."
            )
        if colour is False:
            image = image.convert("L").convert("RGB")
        x[row] = image.resize((width, height), Image.Resampling.BILINEAR)
    if colour is None:
        colour = any((x[block] != x[block, ..., :1]).any() for block in blocks(x.shape))
    x, origins = x if colour else x[..., :1], Origins(files, np.arange(len(files)), np.zeros(len(files), int))
    return RawData(str(root), x, y, "bytes", place=lambda row: f"the image {files[row]}", origins=origins)
