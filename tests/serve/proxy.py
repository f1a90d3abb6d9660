"""A TCP proxy on loopback that drops connections at random: before a request arrives, or before its answer does."""

import contextlib
import random
import socket
import threading
from urllib.parse import urlsplit


class DroppingProxy:
    def __init__(self, url, chance, seed):
        self._target = ("127.0.0.1", urlsplit(url).port)
        self._chance, self._random = chance, random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.drops = {"request": 0, "answer": 0}
        self.is_dropping = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(self._target)
                for ends in ((client, server, "request"), (server, client, "answer")):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, direction):
        with source, contextlib.suppress(OSError):
            while content := source.recv(2**16):
                if self.is_dropping and self._random.random() < self._chance:
                    self.drops[direction] += 1
                    break
                target.sendall(content)
            target.shutdown(socket.SHUT_RDWR)
