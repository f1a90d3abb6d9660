"""What a large step's tokens cost outside the model: dealing them to real ranks, and writing the rollouts. Prints JSON.

By default the step has 47 million sampled tokens, in 1,024 groups of 16, for 8 ranks over gloo. A follower's time
covers receiving its share and building each pack with its loss's inputs. The peer sends every rank the whole batch as a
pickle, and writes Parquet with its default encodings and zstd; the peer's follower time leaves out any conversion.
"""

import argparse
import io
import json
import multiprocessing
import os
import pickle
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

from olmo_rl.distributed.control import ControlGroup
from olmo_rl.learner.config import LearnerConfig
from olmo_rl.learner.sharded import ShardedModel
from olmo_rl.nn.config import ModelConfig
from olmo_rl.nn.packing import Packing
from olmo_rl.objectives.advantages import AdvantageEstimator
from olmo_rl.objectives.policy import PolicyLossConfig
from olmo_rl.store.packed import Packed
from olmo_rl.store.rollouts import StepRollouts, write_groups
from olmo_rl.train.policy_batch import plan_step
from olmo_rl.train.policy_shares import ShareDealer
from olmo_rl.types import Completion, Episode, Group, Prompt

SAMPLES, PROMPT_TOKENS, MEAN_TOKENS, VOCABULARY = 16, 200, 2870, 100_000
PACKING, MODEL_WIDTH = Packing(32_768), 4096


def make_groups(count: int) -> tuple[Group, ...]:
    """Log-normal lengths, token ids by Zipf's law, and four characters of text a token."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(0, 0.7, (count, SAMPLES))
    lengths = np.ceil(lengths * MEAN_TOKENS / lengths.mean()).astype(int)
    words = ["".join(random.choice(list("etaoinshrdlu"), 3)) for _ in range(2000)]
    text = " ".join(words[index] for index in (len(words) ** random.random(2_000_000)).astype(int))
    groups = []
    for number, group_lengths in enumerate(lengths):
        episodes = []
        for index, length in enumerate(group_lengths):
            tokens = Packed("i", (VOCABULARY ** random.random(length)).astype(np.int32).tobytes())
            logprobs = Packed("d", (-random.random(length)).tobytes())
            completion = Completion(tokens, logprobs, Packed("i", bytes(4 * length)), "stop")
            start = random.integers(len(text) - 4 * length)
            episodes.append(Episode(completion, text[start : start + 4 * length], float(index % 2)))
        prompt = Prompt(str(number), tuple(random.integers(VOCABULARY, size=PROMPT_TOKENS).tolist()))
        groups.append(Group(number, 0, prompt, tuple(episodes)))
    return tuple(groups)


def cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = work()
    return round(time.process_time() - started, 3), result


def run_rank(rank: int, args: argparse.Namespace, model: ShardedModel, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=args.ranks)
    control = ControlGroup()
    dealer = ShareDealer(control, PACKING, dp_rank=rank, model_width=MODEL_WIDTH)
    groups = make_groups(args.groups) if rank == 0 else ()
    control.gather(None)
    resident = psutil.Process().memory_info().rss

    def receive_and_pack() -> int:
        (sequences,) = plan_step(groups, AdvantageEstimator("centered")(groups), PolicyLossConfig()).updates
        share = dealer.deal(sequences)
        return sum(len(work.inputs["target_tokens"]) for work in model.passes(share, PACKING) if work.members)

    seconds, tokens = cpu_seconds(receive_and_pack)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident
    by_rank = [SimpleNamespace(**r) for r in control.gather({"seconds": seconds, "tokens": tokens, "bytes": growth})]
    if rank == 0:
        result = {
            "tokens": sum(each.tokens for each in by_rank),
            "rank_0_seconds": by_rank[0].seconds,
            "follower_seconds": max(each.seconds for each in by_rank[1:]),
            "follower_gib": round(max(each.bytes for each in by_rank[1:]) / 2**30, 3),
        }
        Path(folder, "result").write_text(json.dumps(result | measure_rank_zero(groups, Path(folder))))


def measure_rank_zero(groups: tuple[Group, ...], folder: Path) -> dict[str, float]:
    rollouts = StepRollouts(1, groups, (), (), len(groups), (), 1.0, 0)
    seconds, _ = cpu_seconds(lambda: write_groups(folder / "rollouts", rollouts))
    table, sink = pq.read_table(folder / "rollouts"), io.BytesIO()
    peer_seconds, _ = cpu_seconds(lambda: pq.write_table(table, sink, compression="zstd", write_page_checksum=True))
    result = {
        "write_seconds": seconds,
        "file_gib": round((folder / "rollouts").stat().st_size / 2**30, 3),
        "peer_write_seconds": peer_seconds,
        "peer_file_gib": round(sink.tell() / 2**30, 3),
    }
    table = sink = None
    whole = pickle.dumps(groups)
    result["peer_follower_seconds"], _ = cpu_seconds(lambda: pickle.loads(whole))
    return result | {"peer_message_gib": round(len(whole) / 2**30, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=1024)
    parser.add_argument("--ranks", type=int, default=8)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = LearnerConfig().build(ModelConfig("tiny")).policy  # It only builds the packs, and never runs them.
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run_rank, args=(rank, args, model, folder)) for rank in range(args.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        print(Path(folder, "result").read_text())


if __name__ == "__main__":
    main()
