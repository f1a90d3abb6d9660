import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from olmo_rl.nn.packing import MAX_REUSE, Pack, Packing

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(np.array), min_size=1, max_size=14)
quick = settings(derandomize=True, deadline=None, max_examples=60)


@quick
@given(SEQUENCES, st.booleans(), st.integers(1, 4))
def test_each_target_sees_exactly_its_own_prefix(sequences, share, multiple_of):
    pack = Pack(sequences, [0] * len(sequences), share=share, multiple_of=multiple_of)
    assert len(pack.tokens) % multiple_of == 0
    index = torch.arange(len(pack.tokens))
    for sequence, rows in zip(sequences, pack.target_rows.split(pack.target_counts), strict=True):
        for position, row in enumerate(rows):
            visible = (index <= row) & (row < pack.reach)
            assert pack.tokens[visible].tolist() == sequence[: position + 1].tolist()
            assert pack.positions[visible].tolist() == list(range(position + 1))


@quick
@given(SEQUENCES)
def test_every_distinct_prefix_is_stored_once(sequences):
    [[members]] = Packing(1000).plan(sequences, ranks=1, width=64)
    pack = Pack([sequences[index] for index in members], [0] * len(members))
    assert len(pack.tokens) == len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})


@quick
@given(SEQUENCES, st.integers(1, 30), st.integers(1, 4), st.booleans(), st.sampled_from([None, 1, 3]))
def test_a_plan_holds_each_sequence_once_within_the_budget(sequences, tokens, ranks, share, fixed):
    plan = Packing(tokens, fixed, share).plan(sequences, ranks, width=1)
    assert len(plan) == ranks and len({len(passes) for passes in plan}) == 1
    packs = [members for passes in plan for members in passes]
    assert sorted(index for members in packs for index in members) == list(range(len(sequences)))
    for members in packs:
        chosen = [sequences[index] for index in members]
        if fixed:
            assert len(members) <= fixed
        elif len(members) > 1:
            assert len(Pack(chosen, [0] * len(chosen), share=share).tokens) <= tokens
            assert sum(map(len, chosen)) <= MAX_REUSE * tokens


def test_ranks_wait_little_for_each_other_on_long_tailed_lengths():
    rng, width, sequences = np.random.default_rng(0), 2560, []
    for _ in range(8):
        prompt = rng.integers(1000, size=200)
        lengths = rng.lognormal(7.5, 0.8, 16).clip(1, 8192).astype(int)
        sequences += [np.concatenate([prompt, rng.integers(1000, size=length)]) for length in lengths]

    def cost(members):
        positions = Pack([sequences[i] for i in members], [0] * len(members)).positions if members else torch.zeros(0)
        return float((1 + positions / (6 * width)).sum())

    costs = np.array([[cost(members) for members in passes] for passes in Packing(10240).plan(sequences, 4, width)])
    assert costs.max(0).sum() < 1.12 * costs.mean(0).sum()


def test_one_group_is_divided_evenly():
    sequences = [np.array([7] * 256 + [sample] * 96) for sample in range(8)]
    assert [[len(members) for members in passes] for passes in Packing(4096).plan(sequences, 4, 576)] == [[2]] * 4


def test_one_ranks_packs_are_even_so_that_its_peak_memory_is_low():
    sequences = [np.array([sample] * 100) for sample in range(12)]
    assert [len(members) for members in Packing(1000).plan(sequences, 1, 576)[0]] == [6, 6]
