from olmo_rl.recipes.catalog import load_recipe
from olmo_rl.run.overrides import override
from olmo_rl.store.path_fields import PathKind, map_paths


def test_marked_fields_are_changed_at_any_depth_and_nothing_else_is():
    changes = {
        "dataset.sources": ["a.jsonl", {"path": "b.jsonl", "split": "train"}],
        "dataset.chat_template": "chatml_boxed",
        "eval.sets": {"with.dot": "c.jsonl"},
        "data_loader.rewards.verifiers": {"digits": "mine.py:score", "ranker": {"model": "ranker"}},
    }
    config = override(load_recipe("tiny"), changes)
    before = config.copy()
    seen = []

    def upper(kind, text):
        seen.append((text, kind))
        return text.upper()

    changed = map_paths(config, upper)
    files = dict.fromkeys(["a.jsonl", "b.jsonl", "c.jsonl"], PathKind.DATA)
    assert dict(seen) == files | {"mine.py:score": PathKind.FUNCTION, "ranker": PathKind.MODEL}
    assert (changed.dataset.sources[1].path, changed.dataset.sources[1].split) == ("B.JSONL", "train")
    assert changed.eval.sets == {"with.dot": "C.JSONL"}
    assert config.as_dict() == before.as_dict()
