"""Real rank processes that serve one engine after another, so that each imports torch once."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from snugllm.distributed.messages import Crew, Link, listen


class Pool:
    def __init__(self, size):
        self._members = [self._start() for _ in range(size)]

    def crew(self, settings):
        links, sockets = [], []
        for rank in range(len(settings)):
            if self._members[rank][0].poll() is not None:
                self._members[rank] = self._start()
            process, port = self._members[rank]
            sockets.append(connection := socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

            def hang_up(connection=connection):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

            streams = connection.makefile("rb"), connection.makefile("wb")
            links.append(Link(*streams, "127.0.0.1", process.pid, hang_up, lambda: "has gone"))
        return Crew(links, True, lambda: [each.close() for each in sockets])

    def close(self):
        for process, _ in self._members:
            process.kill()
            process.communicate()

    def _start(self):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )
        return process, int(process.stdout.readline())


if __name__ == "__main__":
    from snugllm.distributed.worker import serve

    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    listener = listen("127.0.0.1")
    print(listener.getsockname()[1], flush=True)
    while True:
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection.makefile("rb") as calls, connection.makefile("wb") as reports:
                serve(calls, reports)
