"""The whole quickstart command on an idle machine, and then beside one busy process. Prints JSON."""

import argparse
import json
import subprocess
import sys
import tempfile
import time

import workloads

from olmo_rl.store.folder import RunFolder


def run_quickstart(flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "olmo_rl", "train", "quickstart", f"--save-folder={folder}/run", *flags]
        started = time.perf_counter()
        subprocess.run(command, stdout=sys.stderr, check=True)
        seconds = time.perf_counter() - started
        run = RunFolder(f"{folder}/run")
        summary = run.evaluation(run.rollout_steps()[-1], "held_out") / "summary.json"
        return {"seconds": seconds, "accuracy": json.loads(summary.read_text())["avg_at_k"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `olmo-rl train`.")
    _, train_flags = parser.parse_known_args()
    idle = run_quickstart(train_flags)
    with workloads.one_busy_process():
        crowded = run_quickstart(train_flags)
    print(json.dumps({"idle": idle, "crowded": crowded, "share": idle["seconds"] / crowded["seconds"]}))
