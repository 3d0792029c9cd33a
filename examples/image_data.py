"""Reading training images from a folder of pictures or from an IDX file."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

FASHION_MNIST = Path(__file__).parent / "data" / "fashion-mnist-5000-idx3-ubyte.gz"

#: The most bytes of pixels that are held in memory, before or after resizing.
MOST_BYTES = 4 << 30

_PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def load_images(path: Path, size: int) -> np.ndarray:
    """uint8 (N, C, size, size), cropped to the centre. C is 1 if every image is grey, and otherwise 3."""
    if path.is_dir():
        files = _picture_files(path)
        _check_size(path, len(files) * size * size * 3)
        images = np.stack([_read_picture(file, size) for file in files])
    else:
        pixels = _read_idx(path)
        _check_size(path, len(pixels) * size * size * math.prod(pixels.shape[3:]))
        images = np.stack([np.atleast_3d(_fit(Image.fromarray(image), size)) for image in pixels])
    grey = all((image == image[..., :1]).all() for image in images)
    return np.ascontiguousarray(np.moveaxis(images[..., :1] if grey else images, -1, 1))


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{path} comes to {size / 2**30:.1f} GiB of pixels; the limit is {MOST_BYTES >> 30} GiB")


def _fit(image: Image.Image, size: int) -> np.ndarray:
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def _picture_files(folder: Path) -> list[Path]:
    def is_picture(file: Path) -> bool:
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        return file.suffix.lower() in _PICTURES and file.is_file() and not hidden

    files = sorted(filter(is_picture, folder.rglob("*")))
    if not files:
        raise ValueError(f"{folder} holds no pictures ({', '.join(sorted(_PICTURES))})")
    return files


def _read_picture(file: Path, size: int) -> np.ndarray:
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16 bits a pixel, which convert() would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            white = Image.new("RGBA", image.size, "white")
            return _fit(Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"), size)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} cannot be read as a picture: {error}") from None


def _read_idx(path: Path) -> np.ndarray:
    """(N, H, W) or (N, H, W, 3), from a file that may be gzipped."""
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if compressed else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0":
                raise ValueError(f"{path} is neither an IDX file nor a folder of pictures")
            if magic[2] != 0x08:
                raise ValueError(f"{path} holds IDX type {magic[2]:#04x}; images must be unsigned bytes (0x08)")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            if len(shape) < 3 or shape[3:] not in ((), (1,), (3,)) or 0 in shape:
                hint = " (labels, perhaps)" if len(shape) == 1 else ""
                raise ValueError(f"{path} holds shape {shape}{hint}; images are (N, H, W) or (N, H, W, 3)")
            _check_size(path, math.prod(shape))
            data = file.read(math.prod(shape) + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    if len(data) != math.prod(shape):
        raise ValueError(f"{path} is damaged or cut short: its header says {shape}, which its length does not match")
    return np.frombuffer(data, np.uint8).reshape(shape if shape[3:] == (3,) else shape[:3])
