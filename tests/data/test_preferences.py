import json
from types import SimpleNamespace

import pytest

from olmo_rl.chat.templates import TEMPLATES
from olmo_rl.data.preferences import PreferenceDatasetConfig
from olmo_rl.errors import UsageError
from olmo_rl.store.path_fields import map_paths

USER = [{"role": "user", "content": "The sky is"}]
BLUE, GREEN = ([{"role": "assistant", "content": colour}] for colour in (" blue.", " green. "))


@pytest.fixture
def build(tmp_path, tokenizer):
    def build(rows, **options):
        (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return PreferenceDatasetConfig([str(tmp_path / "pairs.jsonl")], **options).build(tokenizer)

    return build


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green. "},
        {"chosen": "The sky is blue.", "rejected": "The sky is green.<|im_end|>"},
        {"prompt": USER, "chosen": BLUE, "rejected": GREEN},
        {"chosen": USER + BLUE, "rejected": USER + GREEN},
    ],
)
def test_pairs_have_the_ids_that_trl_gives(build, tokenizer, row):
    from accelerate import PartialState
    from datasets import Dataset
    from trl import RewardTrainer

    PartialState(cpu=True)
    args = SimpleNamespace(dataset_num_proc=None, max_length=None)
    [expected] = RewardTrainer._prepare_dataset(None, Dataset.from_list([row]), tokenizer, args, "train")
    [pair] = build([row]).train
    assert (list(pair.chosen), list(pair.rejected)) == (expected["chosen_ids"], expected["rejected_ids"])


def test_a_prompt_is_rendered_once_however_it_is_given(build):
    rows = [
        {"chosen": USER + BLUE, "rejected": USER + GREEN},
        {"prompt": "The sky is", "chosen": USER + BLUE, "rejected": USER + GREEN, "margin": 0.5},
        {"prompt": "The sky is", "chosen": BLUE, "rejected": GREEN, "margin": "2"},
        {"instruction": "The sky is", "input": "", "chosen": " blue.", "rejected": " green. ", "margin": None},
    ]
    pairs = build(rows).train
    assert all(pair[1:3] == pairs[0][1:3] for pair in pairs) and [pair.margin for pair in pairs] == [0, 0.5, 2, 0]


def test_the_held_out_split_is_seeded_and_shares_no_prompt(build):
    rows = [{"prompt": f"{n % 20:02}", "chosen": f"a{n}", "rejected": "b" * (n + 1)} for n in range(41)]
    dataset = build(rows, held_out=0.25, max_tokens=43)
    train, held_out = ({tuple(pair.chosen[:2]) for pair in part} for part in (dataset.train, dataset.held_out))
    assert (len(dataset.train), len(dataset.held_out), dataset.skipped) == (30, 10, 1) and not train & held_out
    assert build(rows, held_out=0.25, max_tokens=43) == dataset
    assert build(rows, held_out=0.25, max_tokens=43, seed=1).held_out != dataset.held_out


@pytest.mark.parametrize(
    "row, message",
    [
        ({"chosen": "a"}, "line 2: no rejected reply"),
        ({"chosen": "a", "rejected": None}, "line 2: 'rejected' is empty"),
        ({"chosen": USER, "rejected": USER + GREEN}, "line 2: 'chosen' must end with"),
        ({"chosen": "a", "rejected": "b", "margin": "wide"}, "line 2: the margin"),
        ({"chosen": "a", "rejected": "b"}, "line 2: a chat template needs a prompt"),
    ],
)
def test_a_broken_pair_is_named(build, row, message):
    with pytest.raises(UsageError, match=message):
        build([{"chosen": USER + BLUE, "rejected": USER + GREEN}, row])


@pytest.mark.parametrize("name, count", [("instruction_preferences.json", 1100), ("tulu3_sample.jsonl", 97)])
def test_real_files_load_whole(shared, tokenizer, name, count):
    dataset = PreferenceDatasetConfig([str(shared / "data/preferences" / name)], max_tokens=10**6).build(tokenizer)
    assert len(dataset.train) + len(dataset.held_out) == count and dataset.chat_template == tokenizer.chat_template
    assert all(tokenizer.decode(list(pair.chosen)).count("<|im_start|>user") == 1 for pair in dataset.held_out)


@pytest.mark.parametrize("template", [*TEMPLATES, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_a_built_in_template_or_jinja_source_renders_pairs_and_is_no_file(build, tokenizer, template):
    [pair] = build([{"prompt": USER, "chosen": BLUE, "rejected": GREEN}], chat_template=template).train
    assert "blue." in tokenizer.decode(list(pair.chosen)) and "green." in tokenizer.decode(list(pair.rejected))
    assert map_paths(PreferenceDatasetConfig(chat_template=template), lambda *_: "moved").chat_template == template
