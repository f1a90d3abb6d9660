import json

from olmo_rl.data.config import PromptDatasetConfig
from olmo_rl.evals.contamination import warn_of_overlap
from olmo_rl.nn.hub import load_tokenizer


def dataset(file):
    return PromptDatasetConfig([str(file)], max_prompt_tokens=10**6).build(load_tokenizer("tiny"))


def test_a_problem_is_found_inside_other_instructions(tmp_path, caplog):
    def made(name, questions):
        (tmp_path / name).write_text("\n".join(json.dumps({"question": q, "answer": 1}) for q in questions))
        return dataset(tmp_path / name)

    boats = "A boat goes $12$ km upstream in 3 hours and comes back in 2. How fast is the river?"
    coins = "Three fair coins are tossed twice over. Find the chance of seeing the same faces."
    ask = "Think step by step, check your work with care, and put the answer in a box."
    train = made(
        "train.jsonl", ["What is 3 + 4?", f"Solve: {boats.upper().replace('$', '')} Be brief.", f"1 + 1 {ask}"]
    )
    sets = {
        "long": made("long.jsonl", [f"{text} {ask}" for text in (coins, boats, boats.replace("in 3", "in 4"))]),
        "short": made("short.jsonl", ["What is 3 - 4?", "what is 3+4", "What is 3?"]),
        "clean": made("clean.jsonl", [coins]),
    }
    assert warn_of_overlap(train, sets) == {"long": 1, "short": 1, "clean": 0}
    assert len(caplog.messages) == 2
    assert "long.jsonl, line 2" in caplog.messages[0] and "train.jsonl, line 2" in caplog.messages[0]


def test_real_sets_in_two_layouts(shared):
    sets = {year: dataset(shared / f"data/aime_{year}.jsonl") for year in ("2024", "2025")}
    assert warn_of_overlap(dataset(shared / "data/layouts/aime_2024_verl.parquet"), sets) == {"2024": 30, "2025": 0}
