"""Keys and values in pages, which sequences with a common beginning share."""

from typing import Any

import numpy as np
import torch

from olmo_rl.nn.families import architecture_of

PAGE = 16
"""Tokens in a page. Position p of a sequence lies in page `table[p // PAGE]`, at offset `p % PAGE`."""


def pages_for(tokens: Any) -> Any:
    """How many pages hold that many tokens: a number, or an array of them."""
    return -(-tokens // PAGE)


def bytes_per_token(hf_config: Any, dtype: torch.dtype) -> int:
    model = architecture_of(hf_config)
    return 2 * len(model.layer_types) * model.key_heads * model.head_size * dtype.itemsize


class PagedCache:
    """One allocation for good. A page is free when no sequence uses it, and is written only while one alone does."""

    def __init__(self, hf_config: Any, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        model = architecture_of(hf_config)
        layers, heads, size = len(model.layer_types), model.key_heads, model.head_size
        # Keys are stored transposed, which makes both products of attention weighted sums of rows.
        self.keys = torch.empty(layers, pages, heads, size, PAGE, dtype=dtype, device=device)
        self.values = torch.empty(layers, pages, PAGE, heads, size, dtype=dtype, device=device)
        self.users = np.zeros(pages, np.int32)

    @property
    def free_pages(self) -> int:
        return len(self.users) - int(np.count_nonzero(self.users))

    def allocate(self, count: int) -> np.ndarray:
        # The lowest pages come first, so the operating system never has to provide the rest.
        pages = np.flatnonzero(self.users == 0)[:count]
        self.users[pages] = 1
        return pages

    def share(self, pages: np.ndarray) -> None:
        self.users[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        self.users[pages] -= 1

    def writable(self, page: int) -> int:
        """The page itself for its only user, else a copy: a sequence that branches off copies this one page."""
        if self.users[page] == 1:
            return page
        self.users[page] -= 1
        copy = int(self.allocate(1)[0])
        self.keys[:, copy] = self.keys[:, page]
        self.values[:, copy] = self.values[:, page]
        return copy
