"""The checksum that the backward pass and the audit each compute, from their own copies of a sample."""

import zlib

import numpy as np
from numpy.typing import ArrayLike


def target_checksum(positions: ArrayLike, targets: ArrayLike) -> int:
    """CRC-32 of the input positions that carry a loss, then of the ids that they predict, as little-endian int32."""
    return zlib.crc32(np.asarray(targets, "<i4").tobytes(), zlib.crc32(np.asarray(positions, "<i4").tobytes()))
