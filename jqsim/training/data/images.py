"""Read images that are sorted into one folder for each class."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jqsim.errors import Error, cannot_read
from jqsim.formats.arrays import blocks, spool
from jqsim.training.config.schema import DataSection
from jqsim.training.data import folders
from jqsim.training.data.rows import RawData, TextLabels

SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
MAX_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def _open_image(path: Path) -> Image.Image:
    """The image in RGB, turned upright if its EXIF data says that the camera was turned."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise Error(f"{path} has more than {MAX_PIXELS:,} pixels, the limit. Make it smaller.") from None
    except (PermissionError, FileNotFoundError) as error:
        raise cannot_read(path, error, "If it is a link, mend it or remove it.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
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


def read(root: Path, all_files: list[Path], keys: DataSection, colour: bool | None, notes: list[str]) -> RawData:
    """The images get three channels or one, as `colour` says. If it is None, they get three if any has colour."""
    files, y = folders.with_suffix(all_files, SUFFIXES), None
    if keys.task == "regression":
        raise Error(f"{root} holds images, which have no numbers to predict. For regression, use arrays or CSV.")
    if keys.task == "classification":
        files = [file for file in files if file.parent != root]
        if not files:
            raise Error(f"{root} has no folders of images. Put each class's images in a folder named after it.")
        names, indices = np.unique(folders.class_folders(root, files), return_inverse=True)
        y = TextLabels(indices, names.tolist(), [str(root / name) for name in names])
    folders.note_skipped(root, all_files, files, notes)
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
    return RawData(str(root), x if colour else x[..., :1], y, "bytes", place=lambda row: f"the image {files[row]}")
