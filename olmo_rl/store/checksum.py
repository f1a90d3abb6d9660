"""The checksum that the backward pass and the audit each compute, from their own copies of a sample."""

import zlib

import numpy as np
from numpy.typing import ArrayLike


def token_checksum(positions: ArrayLike, tokens: ArrayLike) -> int:
    """CRC-32 of the positions, then of the token ids, as little-endian int32."""
    return zlib.crc32(np.asarray(tokens, "<i4").tobytes(), zlib.crc32(np.asarray(positions, "<i4").tobytes()))
