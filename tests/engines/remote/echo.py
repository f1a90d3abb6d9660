"""A served object that starts at once."""

import asyncio
import os
import subprocess

from olmo_rl.engines.remote.wire import serve


class Echo:
    cancelled = False

    async def environment(self):
        return dict(os.environ)

    async def spawn(self):
        """A grandchild in a process group of its own, as Ray's workers are."""
        return os.getpid(), subprocess.Popen(["sleep", "600"], process_group=0).pid

    async def fail(self, error):
        raise error

    async def wait(self):
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled = True

    async def was_cancelled(self):
        return self.cancelled


if __name__ == "__main__":
    asyncio.run(serve(Echo()))
