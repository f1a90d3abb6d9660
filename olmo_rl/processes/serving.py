"""The called side of a `Peer`."""

import asyncio
import contextlib
import os
import sys
import traceback
from typing import NoReturn

from olmo_rl.errors import RunError, UsageError
from olmo_rl.processes.messages import CALLER_VARIABLE, Answer, Call, read_message, write_message


async def serve(target: object) -> NoReturn:
    """Answers calls to the coroutine methods of `target`, and ends the process when the caller has gone."""
    address, port, key = os.environ.pop(CALLER_VARIABLE).split()
    reader, writer = await asyncio.open_connection(address, int(port))
    writer.write(key.encode())
    os.environ["OLMO_RL_ADDRESS"] = writer.get_extra_info("sockname")[0]
    tasks: dict[int, asyncio.Task[None]] = {}
    errors_shown: set[type] = {RunError}

    async def answer(call: Call) -> None:
        try:
            value = await getattr(target, str(call.method))(*call.arguments)
            write_message(writer, Answer(call.number, value))
        except ValueError as error:
            write_message(writer, Answer(call.number, str(error), UsageError))
        except Exception as error:
            if type(error) not in errors_shown:  # One failure reaches every request under way.
                errors_shown.add(type(error))
                traceback.print_exc()
            write_message(writer, Answer(call.number, str(error) or repr(error), RunError))
        finally:
            tasks.pop(call.number, None)

    with contextlib.suppress(OSError, EOFError):
        while True:
            call = await read_message(reader)
            if call.method is not None:
                tasks[call.number] = asyncio.create_task(answer(call))
            elif task := tasks.pop(call.number, None):
                task.cancel()
    sys.stderr.flush()
    os._exit(0)


def own_address() -> str:
    """The address at which the caller reaches this machine."""
    return os.environ["OLMO_RL_ADDRESS"]
