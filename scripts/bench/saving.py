"""How long a save holds up training: written in the background, against written at once. Both run in one Trainer."""

import argparse
import json
import shutil
import tempfile
import time
from dataclasses import dataclass, field
from statistics import median

from olmo_core.train import Duration
from olmo_core.train.callbacks import Callback, CheckpointerCallback

from olmo_rl import ModelConfig, load_recipe, start_run


@dataclass
class TimeBothWays(Callback):
    repeats: int
    seconds: dict[str, list[float]] = field(default_factory=lambda: {"at_once": [], "background": []})

    def post_step(self) -> None:
        for _ in range(self.repeats):
            started = time.perf_counter()
            path = self.trainer.save_checkpoint()
            self.seconds["at_once"].append(time.perf_counter() - started)
            shutil.rmtree(path)

            started = time.perf_counter()
            path, future = self.trainer.save_checkpoint_async()
            self.seconds["background"].append(time.perf_counter() - started)
            future.result()
            shutil.rmtree(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    config = load_recipe("tiny").replace(model=ModelConfig(args.model), threads=None)
    config.data_loader = config.data_loader.replace(prompts_per_step=1, max_tokens=2, active_sampling=False)
    config.trainer.max_duration = Duration.steps(1)
    config.trainer.callbacks = {"checkpointer": CheckpointerCallback(save_async=True)}
    timer = TimeBothWays(args.repeats)
    with tempfile.TemporaryDirectory() as config.trainer.save_folder:
        start_run(config, {"timer": timer})
    pause = median(timer.seconds["background"]) / median(timer.seconds["at_once"])
    print(json.dumps({"seconds": timer.seconds, "pause_against_at_once": pause}))


if __name__ == "__main__":
    main()
