"""The soak's tool. The model `tiny-agent` has one token that is a whole call to it."""

import time


def peek() -> str:
    """Takes long enough for a fault to find some call under way."""
    time.sleep(0.1)
    return "12345678"
