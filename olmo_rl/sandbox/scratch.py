"""The one folder in which a program may write."""

import os
import subprocess

MAX_BYTES = 64 << 20
MAX_ENTRIES = 1000


def is_overfull(folder: str) -> bool:
    size = entries = 0
    waiting = [folder]
    while waiting:
        try:
            with os.scandir(waiting.pop()) as listing:
                for entry in listing:
                    entries += 1
                    size += entry.stat(follow_symlinks=False).st_size
                    if entries > MAX_ENTRIES or size > MAX_BYTES:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):  # The program is still at work.
            continue
        except OSError:  # What cannot be measured could hold anything.
            return True
    return False


def empty(folder: str) -> None:
    """Keeps the folder itself, to which the Landlock rules are tied."""
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            continue
        # These two manage a tree that is deeper than Python's recursion limit, or whose folders may not be read.
        subprocess.run(["chmod", "-R", "u+rwx", path], stderr=subprocess.DEVNULL)
        if subprocess.run(["rm", "-rf", path], stderr=subprocess.DEVNULL).returncode:
            raise OSError(f"{path} cannot be removed")
