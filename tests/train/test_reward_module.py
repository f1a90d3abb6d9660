import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from olmo_core.train import Duration
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from olmo_rl import LoraConfig, ModelConfig, UsageError, load_recipe, load_tokenizer, start_run
from olmo_rl.data.preferences import Pair
from olmo_rl.nn.hub import model_folder
from olmo_rl.recipes.tasks import DIGITS_WANTED, digit_share
from olmo_rl.run.export import export_run
from olmo_rl.run.overrides import override
from olmo_rl.store.folder import RunFolder
from olmo_rl.store.metrics import read_metrics
from olmo_rl.store.rollouts import StepRollouts, read_groups
from olmo_rl.train.reward_module import RewardTrainModuleConfig
from tests.learner.helpers import assert_close, assert_same, make_data, snapshot, step_gradients
from tests.ranks import run_ranks

PAD = 256
_SIDES = [datum.model_input for datum in make_data(5, 2)]
PAIRS = [Pair(str(i), _SIDES[2 * i] + [PAD] * (i % 2), _SIDES[2 * i + 1], 0.1 * i) for i in range(5)]


def one_step(folder):
    config = RewardTrainModuleConfig(margin=0.5, centering=0.1, pack_tokens=80, precision="float32", max_grad_norm=None)
    module = config.build(ModelConfig(str(folder)))
    held_out = module.evaluate(PAIRS)
    module.train_batch({"pairs": PAIRS[:1]}, dry_run=True)
    module.train_batch({"pairs": PAIRS})
    return module.metrics, held_out, step_gradients(module.learner)[0]


def test_loss_and_gradients_equal_trls_on_one_process_and_under_fsdp(tmp_path):
    from trl import RewardTrainer
    from trl.trainer.reward_trainer import DataCollatorForPreference

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(model_folder("tiny"), num_labels=1).train()
    model.save_pretrained(tmp_path)
    load_tokenizer("tiny").save_pretrained(tmp_path)
    rows = [{"chosen_ids": p.chosen, "rejected_ids": p.rejected, "margin": 0.5 + p.margin} for p in PAIRS]
    trainer = SimpleNamespace(
        model=model,
        args=SimpleNamespace(center_rewards_coefficient=0.1),
        accelerator=SimpleNamespace(gather=torch.clone, gather_for_metrics=torch.as_tensor),
        _metrics={"train": defaultdict(list)},
        _total_train_tokens=0,
        _tp_size=1,
    )
    loss = RewardTrainer.compute_loss(trainer, model, DataCollatorForPreference(PAD)(rows))
    loss.backward()
    expected = {name: trainer._metrics["train"][name][0] for name in ("accuracy", "margin", "mean_reward")}
    expected["loss"] = loss.item()

    for metrics, held_out, gradients in [one_step(tmp_path), *run_ranks(one_step, 2, tmp_path)]:
        assert metrics == pytest.approx({f"train/{name}": value for name, value in expected.items()}, abs=1e-6)
        longer = sum((len(p.chosen) > len(p.rejected)) + (len(p.chosen) == len(p.rejected)) / 2 for p in PAIRS) / 5
        assert held_out == pytest.approx(expected | {"longer_wins_accuracy": longer}, abs=1e-6)
        assert_close(gradients, {name: parameter.grad for name, parameter in model.named_parameters()})


@pytest.fixture
def recipe(tmp_path):
    """Plain-text pairs, of one length so that only the words tell them apart."""
    rows = [{"prompt": f"Q{n}? ", "chosen": f"{n} please", "rejected": f"{n} hurry!"} for n in range(24)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def make(folder, **changes):
        settings = {
            "model.name": "tiny",
            "dataset.sources": [str(tmp_path / "pairs.jsonl")],
            "dataset.held_out": 0.25,
            "data_loader.pairs_per_step": 8,
            "train_module.optim.lr": 3e-3,
            "train_module.precision": "float32",
            "trainer.save_folder": str(tmp_path / folder),
            "trainer.max_duration.value": 3,
        }
        return override(load_recipe("reward-model"), settings | changes)

    return make


@pytest.mark.parametrize("lora", [None, LoraConfig(4)])
def test_it_learns_and_exports_the_same_scores(recipe, tmp_path, lora):
    config = recipe("run", **{"train_module.eval_every": 4})
    config.model.lora = lora
    trainer = start_run(config)
    rows = read_metrics(tmp_path / "run" / "metrics.jsonl")
    assert [row["step"] for row in rows if "eval/accuracy" in row] == [4, 8, 9]
    assert rows[-1]["eval/accuracy"] == 1 and rows[-1]["eval/longer_wins_accuracy"] == 0.5
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] / 2
    assert "chat_template.jinja" in (tmp_path / "run" / "step9" / "checksums.json").read_text()

    export_run(tmp_path / "run", tmp_path / "merged", merge=True)
    load = AutoModelForSequenceClassification.from_pretrained
    models = {folder: load(folder) for folder in (tmp_path / "merged", RunFolder(tmp_path / "run").exported(9))}
    if lora is not None:
        assert all(".lora_" in name or "score" in name for name in trainer.train_module.state_dict()["model"])
        export_run(tmp_path / "run", tmp_path / "adapter")
        base = load(model_folder("tiny"), num_labels=1)
        models[tmp_path / "adapter"] = PeftModel.from_pretrained(base, tmp_path / "adapter")
    pair = trainer.data_loader.dataset.held_out[0]
    number = int(pair.id) - 1
    ours = trainer.train_module.evaluate([pair])
    for folder, model in models.items():
        chats = [
            [{"role": "user", "content": f"Q{number}? "}, {"role": "assistant", "content": f"{number} {word}"}]
            for word in ("please", "hurry!")
        ]
        tokens = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats)["input_ids"]
        chosen, rejected = model(torch.tensor(tokens)).logits[:, 0].tolist()
        assert [chosen - rejected, (chosen + rejected) / 2] == pytest.approx(
            [ours["margin"], ours["mean_reward"]], abs=1e-5
        )


def test_its_export_rewards_a_policy_beside_a_verifier(recipe, tmp_path):
    trained = start_run(recipe("rm")).train_module
    changes = {
        "data_loader.rewards.verifiers.polite.model": str(RunFolder(tmp_path / "rm").exported(9)),
        "dataset.verifier": ["digits", "polite"],
        "trainer.save_folder": str(tmp_path / "policy"),
        "trainer.max_duration.value": 1,
    }
    start_run(override(load_recipe("tiny"), changes))
    group = read_groups(RunFolder(tmp_path / "policy").rollouts(1), StepRollouts).trained[0]
    for episode in group.episodes:
        tokens = [*load_tokenizer("tiny").encode(group.prompt.messages[-1]["content"] + episode.text), 258]
        score = trained.evaluate([Pair("", tokens, tokens)])["mean_reward"]
        assert episode.reward == pytest.approx(digit_share(episode.text, DIGITS_WANTED) + score, abs=1e-4)


def test_a_resumed_run_ends_with_the_same_bits(recipe, tmp_path):
    whole = start_run(recipe("whole"))
    for stop in (2, 3):  # Inside an epoch, then at its end.
        config = recipe("parts")
        config.trainer.hard_stop = Duration.steps(stop)
        assert start_run(config).global_step == stop
    with pytest.raises(UsageError, match="data_loader.seed"):
        start_run(recipe("parts", **{"data_loader.seed": 1}))
    assert_same(snapshot(start_run(recipe("parts")).train_module.learner), snapshot(whole.train_module.learner))
    losses = [
        [row["train/loss"] for row in read_metrics(tmp_path / run / "metrics.jsonl")] for run in ("whole", "parts")
    ]
    assert losses[0] == losses[1] and len(losses[0]) == 9


def fit_and_report(config):
    trainer = start_run(config)
    return trainer.global_step, "olmo_rl_keepalive" in trainer.callbacks


@pytest.mark.full
@pytest.mark.parametrize("file", ["instruction_preferences.json", "tulu3_sample.jsonl"])
def test_it_trains_on_the_real_files_on_two_ranks(recipe, shared, file, tmp_path):
    changes = {"dataset.sources": [str(shared / "data" / "preferences" / file)], "dataset.held_out": 0.02}
    config = recipe("run", **changes, **{"trainer.max_duration.unit": "steps"})
    assert run_ranks(fit_and_report, 2, config) == [(3, True)] * 2
    assert 0 < read_metrics(tmp_path / "run" / "metrics.jsonl")[-1]["eval/loss"] < 2


def test_a_whole_run_on_two_ranks(recipe, tmp_path):
    config = recipe("run", **{"trainer.max_duration.unit": "steps"})
    assert run_ranks(fit_and_report, 2, config) == [(3, True)] * 2
    assert 0 < read_metrics(tmp_path / "run" / "metrics.jsonl")[-1]["eval/loss"] < 2
