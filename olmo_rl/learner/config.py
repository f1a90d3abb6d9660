"""The config that builds a `Learner`."""

from dataclasses import dataclass

from olmo_rl.learner.core import Learner
from olmo_rl.learner.settings import LearnerSettings
from olmo_rl.nn.config import ModelConfig


@dataclass
class LearnerConfig(LearnerSettings):
    """The settings of a `Learner`. The train modules' configs extend it.

    >>> learner = LearnerConfig(pack_tokens=4096).build(ModelConfig("tiny"))
    """

    def build(self, model: ModelConfig) -> Learner:
        """Loads the model. Under torchrun, every rank calls it after `prepare_training_environment`."""
        return Learner(self, model)
