import logging
import subprocess
import sys
import unicodedata
import warnings

from hypothesis import given, settings
from hypothesis import strategies as st

from olmo_rl.run.logs import logging_to, printable, quiet_libraries


def test_control_characters_are_shown_and_other_text_is_kept():
    assert printable("a\x1b[2J\r\x9b\u202e\ud800") == r"a\x1b[2J\r\x9b\u202e\ud800"
    assert printable("[b]é 数\t\\frac\n") == "[b]é 数\t\\frac\n"


@given(st.text())
@settings(derandomize=True, max_examples=50, deadline=None)
def test_no_control_character_survives(text):
    assert {c for c in printable(text) if unicodedata.category(c) == "Cc"} <= {"\n", "\t"}


def test_libraries_go_to_the_file_and_our_warnings_to_the_terminal_once(tmp_path, capsys):
    library, file = logging.getLogger("a_library"), tmp_path / "train.log"
    library.handlers, library.propagate = [handler := logging.StreamHandler(sys.stderr)], False
    with warnings.catch_warnings(), quiet_libraries():
        warnings.simplefilter("always")
        warnings.warn("before the file", stacklevel=1)
        with logging_to(file, rank=0):
            library.warning("from a library")
            warnings.warn("from Python", stacklevel=1)
            logging.getLogger("olmo_rl.anything").warning("ours \x1b[31m")
        logging.getLogger("olmo_rl.anything").warning("after the file")
    assert capsys.readouterr().err == "warning: ours \\x1b[31m\nwarning: after the file\n"
    assert all(text in file.read_text() for text in ("from a library", "from Python", "ours"))
    assert (library.handlers, library.propagate) == ([handler], False)


def test_importing_the_libraries_says_nothing():
    command = [sys.executable, "-m", "olmo_rl", "train", "tiny", "--dry-run"]
    assert subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stderr == ""
