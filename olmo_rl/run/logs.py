"""Where messages go: our own to standard error, and those of libraries to a run's log file or nowhere."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from olmo_rl.notices import NOTICE

# Commands share a folder's log. These lines tell a reader which parts of it are about the run that the folder holds.
# Stored logs hold these words, so they must not change.
COMMAND_BEGINS = "A command has the folder."
RUN_BEGINS = "The command is accepted, and starts a run."
RUN_GOES_ON = "The command is accepted, and resumes the run."

# These libraries install handlers of their own when they are imported, here or in a worker process.
_QUIET_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}
# Control characters but tab and newline; line and paragraph separators; marks that reorder text; lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with everything that a terminal would obey, rather than show, written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _OwnMessages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= (NOTICE if os.environ.get("RANK", "0") == "0" else logging.ERROR):
            label = "warning: " if record.levelno >= logging.WARNING else ""
            # Looked up for each message, since the live view replaces standard error.
            with contextlib.suppress(OSError):
                print(f"{label}{printable(record.getMessage())}", file=sys.stderr, flush=True)


class _PrintableFormatter(logging.Formatter):
    """People read a log with `cat` and `tail`, and it quotes their data and the model's replies."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


_OWN_MESSAGES = _OwnMessages()


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Only our own notices and warnings reach standard error. Enter it before importing the libraries."""
    with _default_variables(_QUIET_ENVIRONMENT), _collecting(logging.NullHandler()):
        yield


@contextlib.contextmanager
def logging_to(file: Path, rank: int) -> Iterator[None]:
    """Every library's messages go to the file. Only our own notices and warnings reach standard error."""
    to_file = logging.FileHandler(file, encoding="utf-8", errors="replace")
    to_file.setFormatter(_PrintableFormatter(f"%(asctime)s rank {rank} %(levelname)s %(name)s: %(message)s"))
    to_file.setLevel(logging.INFO if rank == 0 else logging.WARNING)
    with contextlib.ExitStack() as undo:
        undo.callback(_close, to_file)
        undo.enter_context(_collecting(to_file))
        undo.enter_context(_default_variables({"OLMO_RL_LOG_FILE": str(file.resolve())}))  # For engine processes.
        for logger in list(logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger) and any(map(_writes_to_terminal, logger.handlers)):
                undo.callback(vars(logger).update, handlers=logger.handlers, propagate=logger.propagate)
                undo.callback(logger.setLevel, logger.level)
                logger.handlers, logger.propagate = [], True
                logger.setLevel(min(logger.level or logging.WARNING, logging.WARNING))
        yield


@contextlib.contextmanager
def _default_variables(variables: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _close(handler: logging.Handler) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the error that ended the run says more than this one.
        handler.close()


@contextlib.contextmanager
def _collecting(handler: logging.Handler) -> Iterator[None]:
    """Hands all records and Python's warnings to `handler`. It may be nested."""
    own = logging.getLogger("olmo_rl")
    with contextlib.ExitStack() as undo:
        logging.root.addHandler(handler)
        undo.callback(logging.root.removeHandler, handler)
        undo.callback(logging.root.setLevel, logging.root.level)
        logging.root.setLevel(logging.INFO)  # At a higher level, OLMo-core prints some messages instead.
        if _OWN_MESSAGES not in own.handlers:
            own.addHandler(_OWN_MESSAGES)
            undo.callback(own.removeHandler, _OWN_MESSAGES)
            logging.captureWarnings(True)
            undo.callback(logging.captureWarnings, False)
        yield


def _writes_to_terminal(handler: logging.Handler) -> bool:
    streams = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return isinstance(handler, logging.StreamHandler) and (getattr(handler, "stream", None) or False) in streams
