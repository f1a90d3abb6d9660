"""A run in small, which handles signals itself and uses its engine after each."""

import asyncio
import os
import signal
import sys

from olmo_rl.engines.config import EngineConfig
from olmo_rl.engines.protocol import Request, Sampling
from olmo_rl.nn.hub import load_hf_config, model_folder
from olmo_rl.nn.weights import FolderWeights


async def main():
    signals = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    pool = EngineConfig(ray=True).build(load_hf_config("tiny"), model_folder("tiny"), max_length=2048)
    await pool.start()
    await asyncio.to_thread(pool.publish, 0, FolderWeights(model_folder("tiny")))
    print("ready", "ray" in sys.modules, flush=True)
    while True:
        number = await signals.get()
        await asyncio.sleep(0.5)  # Time for the signal to do harm, if it can.
        (completion,) = await pool.generate(Request("a", (1,), (0,), Sampling(max_tokens=3)))
        print(number.name, len(completion.tokens), pool.restarts, flush=True)


if __name__ == "__main__":
    os.environ.pop("RAY_ADDRESS", None)
    asyncio.run(main())
