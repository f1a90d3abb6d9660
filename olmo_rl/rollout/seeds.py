"""Sampling seeds that depend on what is sampled, not on when or where."""

import hashlib


def sample_seeds(seed: int, epoch: int, prompt_id: str, samples: int) -> tuple[int, ...]:
    digest = hashlib.shake_128(f"{seed}/{epoch}/{prompt_id}".encode()).digest(8 * samples)
    return tuple(int.from_bytes(digest[8 * i : 8 * i + 8], "little") >> 2 for i in range(samples))
