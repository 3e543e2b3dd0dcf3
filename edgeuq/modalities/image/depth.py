"""From pixels of 16 bits to pixels of 8. Many cameras fill only the low 10, 12 or 14 of them."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from edgeuq.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Bits = Literal[8, 10, 12, 14, 16]

_FULL_FROM = 2**14  # no shallower camera reaches this
_BITS_PER_SAMPLE = 258  # of TIFF
_GIVE_BITS = 'Give the camera\'s depth as "bits" in --preprocess, at export'


class DepthError(Exception):
    """Its message follows the picture's name."""


def stored_depth(image: "Image") -> Literal["colour", 12, 16] | None:
    """A depth that its file states, or that it has 16-bit colour. Decoding it loses both."""
    for decoder, *_, arguments in getattr(image, "tile", None) or ():
        is_grey = image.mode.startswith("I")
        if is_grey and decoder.startswith("ppm") and arguments[-1] < 2**16 - 1:
            return 16  # Pillow stretches it to that
        if is_grey and getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,):
            return 12
        if not is_grey and (";16B" in str(arguments) or ";16L" in str(arguments)):
            return "colour"
    return None


def with_eight_bits(
    image: "Image", stored: Literal["colour", 12, 16] | None, bits: Bits | None
) -> "Image":
    import PIL.Image

    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() >= 2**16:
            raise ValueError("its 32-bit pixels have no known range; 8 or 16 bits are needed")
        # Pillow's own conversion clips at 255, which turns nearly every pixel white.
        return PIL.Image.fromarray(eight_bits(pixels, stored if isinstance(stored, int) else bits))
    is_in_doubt = stored == "colour" and bits != 16  # Pillow has kept only the high bytes
    if is_in_doubt and (bits or np.asarray(image.convert("RGB")).max() < _FULL_FROM >> 8):
        raise DepthError(
            "has 16-bit colour that may not fill its range, and the low bits of such a file "
            f"cannot be read. Save it with 8 bits, or pass it as a uint16 array. {_GIVE_BITS}."
        )
    return image


def eight_bits(pixels: Array, bits: Bits | None) -> Array:
    """A fourth or a second channel is the transparency, which says nothing of the depth."""
    has_alpha = pixels.ndim == 3 and pixels.shape[2] in (2, 4)
    brightest = int((pixels[..., :-1] if has_alpha else pixels).max(initial=0))
    if bits is None and 0 < brightest < _FULL_FROM:
        raise DepthError(
            f"has 16 bits a pixel, but none above {brightest:,}. It may be dark, or from a camera "
            f"with fewer bits. {_GIVE_BITS}; 16 takes it as dark."
        )
    if brightest >> (bits or 16):
        raise DepthError(
            f"has a pixel of {brightest:,}, which is too much for the model's {bits} bits. "
            f"{_GIVE_BITS}."
        )
    return np.asarray((pixels >> ((bits or 16) - 8)).clip(max=255), np.uint8)
