import pytest


@pytest.fixture
def tokenizer():
    """A byte-level tokenizer with a ChatML-like template, which a test may change."""
    from olmo_rl.nn.hub import load_tokenizer

    return load_tokenizer("tiny")
