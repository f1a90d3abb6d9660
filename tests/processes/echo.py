"""A served object that starts at once."""

import asyncio
import os
import subprocess

from olmo_rl.processes.serving import serve


class Echo:
    cancelled = False

    async def environment(self):
        return dict(os.environ)

    async def spawn(self):
        """Grandchildren: in a group of its own, as Ray's workers are; in its own session; and an orphaned daemon."""
        grouped = subprocess.Popen(["sleep", "600"], process_group=0)
        apart = subprocess.Popen(["sleep", "600"], start_new_session=True)
        daemon = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True, env={})
        return os.getpid(), grouped.pid, apart.pid, int(daemon)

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
