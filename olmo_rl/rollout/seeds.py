"""Sampling seeds that depend on what is sampled, not on when or where."""

import hashlib


def sample_seeds(seed: int, epoch: int, prompt_id: str, samples: int) -> tuple[int, ...]:
    digest = hashlib.shake_128(f"{seed}/{epoch}/{prompt_id}".encode()).digest(8 * samples)
    return tuple(_as_seed(digest[8 * index : 8 * index + 8]) for index in range(samples))


def turn_seed(sample_seed: int, turn: int) -> int:
    """An engine's random numbers depend on the seed and the place in a reply, so each turn needs its own seed."""
    if turn == 0:
        return sample_seed
    return _as_seed(hashlib.shake_128(f"{sample_seed}/turn {turn}".encode()).digest(8))


def environment_seed(seeds: tuple[int, ...]) -> int:
    """One for a whole group, whose episodes must face the same task. It has 32 bits, as NumPy's seeds do."""
    return seeds[0] % 2**32


def _as_seed(eight_bytes: bytes) -> int:
    return int.from_bytes(eight_bytes, "little") >> 2
