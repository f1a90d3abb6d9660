"""Draws tokens by inverting the cumulative distribution: one random number a token, and no sort of the vocabulary."""

import numpy as np
import torch
from torch import Tensor

BLOCK = 256


def uniforms(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Numbers in [0, 1) that depend on nothing but seed and position: SplitMix64, started from the scrambled seed."""
    state = _scramble(seeds.astype(np.uint64)) + (positions + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (_scramble(state) >> np.uint64(11)) * 2.0**-53


def _scramble(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def draw(
    logits: Tensor,
    temperatures: np.ndarray,
    top_ps: np.ndarray,
    rows: np.ndarray,
    randoms: np.ndarray,
    top_ks: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A token and its log-prob for each of `randoms`, from its row of `logits`, which then holds the odds.

    Temperature, top-p and top-k (0 is off) are given for each row. Logits that are not finite give a valid token
    and NaN.
    """

    def here(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(logits.device)

    greedy, vocabulary, row = temperatures == 0, logits.shape[1], here(rows)
    best = logits.argmax(1) if greedy.any() else None
    odds = logits.sub_(logits.amax(1, keepdim=True))
    divisors = np.where(greedy, 1, np.maximum(temperatures, 1e-30)).astype(np.float32)
    if (divisors != 1).any():
        odds.div_(here(divisors)[:, None])
    odds.exp_()
    if top_ks is not None:
        for count in np.unique(top_ks[(top_ks > 0) & (top_ks < vocabulary)]):
            limited = here(np.flatnonzero((top_ks == count) & ~greedy))
            kept = odds[limited]
            odds[limited] = kept.masked_fill_(kept < kept.topk(int(count)).values[:, -1:], 0)
    truncated = np.flatnonzero((top_ps < 1) & ~greedy)
    if len(truncated):
        odds[here(truncated)] = _nucleus(odds[here(truncated)], here(top_ps[truncated]))

    # First a block of the vocabulary, then a token in it: only those two short sums need to be cumulative.
    whole = vocabulary // BLOCK * BLOCK
    masses = [odds[:, :whole].unflatten(1, (whole // BLOCK, BLOCK)).sum(2), odds[:, whole:].sum(1, keepdim=True)]
    blocks = torch.cat(masses, 1).double()[row]
    block, fraction = _invert(blocks, here(randoms)[:, None])
    ids = block * BLOCK + torch.arange(BLOCK, device=logits.device)
    inside = odds[row[:, None], ids.clamp(max=vocabulary - 1)].masked_fill_(ids >= vocabulary, 0).double()
    tokens = (block * BLOCK + _invert(inside, fraction)[0])[:, 0].clamp_(max=vocabulary - 1)
    if best is not None:
        tokens = torch.where(here(greedy)[row], best[row], tokens)
    logprobs = (odds[row, tokens] / blocks.sum(1)).log().float()
    return tokens.cpu().numpy(), logprobs.cpu().numpy()


def _invert(masses: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """The entry of each row in which that fraction of its mass falls, never an empty one, and how far into it."""
    ends = masses.cumsum(1)
    point = fraction.clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = (ends <= point).sum(1, keepdim=True).clamp_(max=masses.shape[1] - 1)
    return index, 1 - (ends.gather(1, index) - point) / masses.gather(1, index)


def _nucleus(odds: Tensor, top_ps: Tensor) -> Tensor:
    """Keeps the fewest likeliest tokens that hold `top_ps` of each row's mass, and any that tie with the last."""
    needed = odds.sum(1).double() * top_ps
    floors = torch.zeros_like(odds[:, :1])
    rows, count = torch.arange(len(odds), device=odds.device), 64
    while len(rows):
        count = min(count, odds.shape[1])
        likeliest = odds[rows].topk(count).values
        last = (likeliest.double().cumsum(1) < needed[rows, None]).sum(1, keepdim=True)
        floors[rows] = likeliest.gather(1, last.clamp(max=count - 1))
        rows = rows[(last[:, 0] == count) & (count < odds.shape[1])]
        count *= 16
    return odds.masked_fill_(odds < floors, 0)
