"""The teacher of on-policy distillation: a frozen model that scores the tokens that the student sampled."""

import math
from dataclasses import dataclass, field

import numpy as np
from olmo_core.config import Config

from olmo_rl.errors import UsageError
from olmo_rl.learner.batch import Batch
from olmo_rl.learner.core import Learner
from olmo_rl.learner.sharded import ShardedModel
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.hub import load_hf_config, load_tokenizer
from olmo_rl.store.path_fields import PathKind, holds


@dataclass
class TeacherConfig(Config):
    """On-policy distillation, after Thinking Machines' post of that name.

    A token's advantage grows by `weight` times the teacher's log-prob less the student's, which lowers the reverse KL
    divergence token by token. With `advantages="none"`, that is all the student learns from:

        PolicyTrainModuleConfig(advantages="none", teacher=TeacherConfig("runs/quickstart/hf/step000030"))
    """

    name: str | None = field(default=None, metadata=holds(PathKind.MODEL))
    """A model with the student's tokenizer: a folder, or a name on the hub. Unset, there is no teacher."""
    weight: float = 1.0
    """How much the teacher counts beside the reward's advantage."""

    def validate(self) -> None:
        if not 0 < self.weight < math.inf:
            raise UsageError(f"train_module.teacher.weight must be above 0, not {self.weight}.")
        if self.name is None and self.weight != 1:
            raise UsageError("train_module.teacher.weight is set, but there is no train_module.teacher.name.")

    def check(self, student: ModelConfig) -> None:
        """Refuses a teacher to which the student's token ids mean something else. It loads no weights."""
        if self.name is None:
            return
        same_tokens = load_tokenizer(self.name).get_vocab() == load_tokenizer(student.source).get_vocab()
        if not same_tokens or load_hf_config(self.name).vocab_size < load_hf_config(student.source).vocab_size:
            raise UsageError(
                f"The teacher '{self.name}' has another vocabulary than '{student.name}', so it cannot score the "
                "student's tokens. Set train_module.teacher.name to a model with the same tokenizer."
            )


class Teacher:
    """It is sharded as the student is, and runs the student's packs. Every rank makes the same calls."""

    def __init__(self, name: str, student: Learner) -> None:
        # It rounds its logits as the student does, or the difference in rounding would count as an advantage.
        model = ModelConfig(name, float32_head=student.model_config.float32_head)
        self._model = ShardedModel(model, student.ranks, frozen=True)
        self._packing = student.packing

    def logprobs(self, share: Batch, temperature: float) -> dict[int, np.ndarray]:
        """At the student's temperature, so that a student which equals its teacher has nothing left to learn."""
        return self._model.logprobs(share, self._packing, temperature)
