import pytest

from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.rewards.config import RewardConfig, VerifierConfig
from olmo_rl.rewards.mismatches import warn_of_unasked_math_format


def rows(source, request=""):
    return [{"question": f"What is {n} + 1? {request}", "answer": n + 1, "data_source": source} for n in range(3)]


def always(completion, ground_truth):
    return 1.0


def warnings(caplog, data, verifiers=None, **settings):
    dataset = PromptDatasetConfig(data, **settings).build(load_tokenizer("tiny"))
    warn_of_unasked_math_format(RewardConfig(verifiers=verifiers or {}), dataset)
    return [message for message in caplog.messages if "--dataset.verifier=gsm8k" in message]


@pytest.mark.parametrize(
    "settings, warns",
    [
        ({}, True),
        ({"verifier": "math_aime_2025"}, True),
        ({"system_prompt": "Answer in a few words."}, True),
        ({"system_prompt": "Put your answer in \\boxed{}."}, False),
        ({"system_prompt": "End with a line '**Answer**: ...'."}, False),
        ({"chat_template": "chatml_boxed"}, False),
        ({"chat_template": "answer_line"}, False),
        ({"chat_template": "think_answer"}, False),
        ({"verifier": "gsm8k"}, False),
    ],
)
def test_prompts_that_never_ask_for_what_math_reads_get_a_warning(caplog, settings, warns):
    assert len(warnings(caplog, rows("sums"), **settings)) == warns


@pytest.mark.parametrize(
    "name, verifiers, warns",
    [
        ("math", {"math": VerifierConfig(weight=2.0)}, True),
        ("math", {"mathematica": always}, True),
        ("sums", {"sums": "math"}, True),
        ("math", {"math": always}, False),
        ("math_mine_hard", {"math_mine": always}, False),
    ],
)
def test_the_warning_follows_what_a_name_stands_for(caplog, name, verifiers, warns):
    assert len(warnings(caplog, rows("sums"), verifiers, verifier=name)) == warns


def test_one_warning_names_only_the_sources_that_do_not_ask(caplog):
    data = rows("asks", "Use \\boxed{}.")
    for number in range(7):
        data += rows(f"s{number}")
    [warning] = warnings(caplog, data)
    assert "the prompts of s0, s1, s2, s3, s4 and 2 more ask for neither" in warning
