"""The workers of a script's nodes. Each watches its own ranks, and all see every report."""

import json
import socket
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from trainmark.spec.world import World
from trainmark.worker.external.environment import Rendezvous


class Nodes:
    def __init__(self, world: World, password: str) -> None:
        self._world, self._lines = world, list[Connection]()
        if world.size == 1:
            return
        self._host, _, port = world.peers[0].rpartition(":")
        if world.rank == 0:
            with Listener(("", int(port)), backlog=world.size, authkey=password.encode()) as door:
                while len(self._lines) < world.size - 1:
                    with suppress(AuthenticationError, EOFError, ConnectionError):
                        self._lines.append(door.accept())
        while not self._lines:  # the launcher ends a long wait
            with suppress(ConnectionError):
                self._lines.append(Client((self._host, int(port)), authkey=password.encode()))
            time.sleep(0.1)

    def gathered(self, own: Any) -> list[Any]:
        """Each node's value, in their order."""
        if self._world.rank:
            self._lines[0].send_bytes(json.dumps([self._world.rank, own]).encode())
            return list(json.loads(self._lines[0].recv_bytes()))
        by_rank = dict([(0, own), *(json.loads(line.recv_bytes()) for line in self._lines)])
        every = [by_rank[rank] for rank in sorted(by_rank)]
        for line in self._lines:
            line.send_bytes(json.dumps(every).encode())
        return every

    def rendezvous(self) -> Rendezvous:
        if self._world.size == 1:
            return Rendezvous()
        with socket.socket() as free:
            free.bind(("", 0))
            port = free.getsockname()[1]
        return Rendezvous(self._world.rank, self._host, self.gathered(port)[0])
