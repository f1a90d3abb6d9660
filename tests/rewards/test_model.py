import asyncio
import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from olmo_rl.data.preferences import PreferenceDatasetConfig
from olmo_rl.errors import UsageError
from olmo_rl.nn.hub import load_hf_config, load_tokenizer
from olmo_rl.rewards.config import RewardConfig, VerifierConfig
from olmo_rl.types import Completion, Prompt


@pytest.mark.parametrize("chat_template, has_pad", [("tokenizer", True), ("plain", True), ("tokenizer", False)])
def test_completions_score_as_their_training_pairs_do(tmp_path, chat_template, has_pad):
    question, texts = "What is 3 + 4?", ["7", "I think that it is 8."]
    (tmp_path / "pairs.json").write_text(json.dumps({"prompt": question, "chosen": texts[0], "rejected": texts[1]}))
    tokenizer, config = load_tokenizer("tiny"), load_hf_config("tiny")
    pairs = PreferenceDatasetConfig([str(tmp_path / "pairs.json")], chat_template=chat_template).build(tokenizer)
    tokenizer.chat_template = pairs.chat_template
    config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id if has_pad else None
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    right, wrong = (model(torch.tensor([list(ids)])).logits.item() for ids in pairs.train[0][1:3])
    assert abs(right - wrong) > 1e-3

    async def score(*verifiers):
        scorer = RewardConfig(verifiers={"taste": VerifierConfig(model=str(tmp_path / "model"), weight=0.5)}).build(99)
        await scorer.start()
        try:
            prompt = Prompt("1", (), "7", verifiers, messages=({"role": "user", "content": question},))
            return await scorer.score(prompt, [Completion()] * 3, [*texts, texts[0]])
        finally:
            await scorer.close()

    alone, mixed = asyncio.run(score("taste")), asyncio.run(score("taste", "gsm8k"))
    assert [e.reward for e in alone] == pytest.approx([right / 2, wrong / 2, right / 2], abs=1e-5)
    assert [e.reward for e in mixed] == pytest.approx([1 + right / 2, wrong / 2, 1 + right / 2], abs=1e-5)
    assert [e.correct for e in alone + mixed] == [False, False, False, True, False, True]


def test_a_model_with_no_trained_head_is_refused():
    with pytest.raises(UsageError, match="not a reward model"):
        RewardConfig(verifiers={"taste": VerifierConfig(model="tiny")}).check(["taste"])
