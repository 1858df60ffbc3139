"""A folder of images for each class."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jqsim.errors import Error
from jqsim.formats.arrays import blocks, spool
from jqsim.training.config.schema import Data
from jqsim.training.data import folders
from jqsim.training.data.rows import Stored, Words

SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
MOST_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def _opened(path: Path) -> Image.Image:
    """Upright, and as RGB."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise Error(f"{path} has more than {MOST_PIXELS:,} pixels, the limit. Make it smaller.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise Error(f"{path} cannot be read as an image ({error}). Replace it or remove it.") from None
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise Error(f"{path} has pixels of no fixed range. Save it with 8 bits, or put the data in a .npy.")
    if image.has_transparency_data and np.asarray((image := image.convert("RGBA")).getchannel("A")).min() < 255:
        raise Error(f"{path} has transparent pixels, so its background is unknown. Save it on a solid background.")
    return image.convert("RGB")


def read(root: Path, everything: list[Path], keys: Data, colour: bool | None, notes: list[str]) -> Stored:
    files, y = folders.with_suffix(everything, SUFFIXES), None
    if keys.task == "regression":
        raise Error(f"{root} holds images, which have no numbers to predict. For regression, use arrays or CSV.")
    if keys.task == "classification":
        if not (files := [file for file in files if file.parent != root]):
            raise Error(f"{root} has no folders of images. Put each class's images in a folder named after it.")
        names, indices = np.unique(folders.class_folders(root, files), return_inverse=True)
        y = Words(indices, names.tolist(), [str(root / name) for name in names])
    folders.note_skipped(root, everything, files, notes)
    size = (keys.image_size[1], keys.image_size[0]) if keys.image_size else _opened(files[0]).size
    x = spool((len(files), size[1], size[0], 3), np.uint8)
    for row, file in enumerate(files):
        image = _opened(file)
        if image.size != size and not keys.image_size:
            raise Error(
                f"{file} is {image.height} x {image.width}, and {files[0]} is {size[1]} x {size[0]}. "
                "Set data.image_size = [height, width] to resize them all."
            )
        x[row] = (image.convert("L").convert("RGB") if colour is False else image).resize(
            size, Image.Resampling.BILINEAR
        )
    tinted = colour if colour is not None else any((x[part] != x[part, ..., :1]).any() for part in blocks(x.shape))
    return Stored(str(root), x if tinted else x[..., :1], y, "bytes")
