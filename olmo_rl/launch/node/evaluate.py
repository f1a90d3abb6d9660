"""An evaluation job: `olmo-rl eval` on each exported model of a run, for each of the config's `eval.sets`.

What an earlier job finished is not sampled again, so launching it again covers only the newer exports.
"""

import json
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

from olmo_rl.launch.node.manifest import job_folder
from olmo_rl.store.folder import RunFolder


def exported_models(folder: Path) -> list[Path]:
    exports = RunFolder(folder).exported(0).parent
    return sorted(config.parent for config in exports.glob("step*[0-9]/config.json"))


def evaluate(model: Path, arguments: list[str], out: Path) -> dict:
    """Returns the summary. A signal is passed on, so that the evaluation saves its tokens."""
    command = [sys.executable, "-m", "olmo_rl", "eval", str(model), *arguments, f"--out={out}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        summary, _ = process.communicate()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if process.returncode:
        sys.exit(process.returncode)
    return json.loads(summary)


def main() -> None:
    folder = Path(os.environ["OLMO_RL_SAVE_FOLDER"])
    plan = json.loads((job_folder() / "evaluations.json").read_text())
    models = exported_models(folder)
    if not models:
        sys.exit(
            f"olmo-rl: error: {folder} has no exported model in hf/. Give the --save-folder of a run that has ended, "
            "or that has trainer.callbacks.export.every."
        )
    for model in models:
        for name, arguments in plan["sets"].items():
            out = folder / "hf-eval" / model.name / f"{name}-{zlib.crc32(json.dumps(arguments).encode()):08x}"
            print(f"Evaluating {model.name} on {name}.", file=sys.stderr, flush=True)
            summary = evaluate(model, arguments + plan["engine"], out)
            print(json.dumps({"model": model.name, "set": name, "folder": str(out)} | summary), flush=True)


if __name__ == "__main__":
    main()
