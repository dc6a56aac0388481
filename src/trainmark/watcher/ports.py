"""Runs that take turns are alive together, and each would claim the script's rendezvous port."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmark.watcher.channel import settings


def use_own_ports(distributed: Any) -> None:
    plain = distributed.TCPStore.__init__

    def start(store: Any, *args: Any, **kwargs: Any) -> None:
        if "master_listen_fd" not in kwargs or kwargs["master_listen_fd"] is None:
            if len(args) > 1:
                args = (args[0], _in_place_of(args[1]), *args[2:])
            else:
                kwargs["port"] = _in_place_of(kwargs["port"])
        plain(store, *args, **kwargs)
        _agreed(store.port, store.port)  # which it may now tell the ranks

    distributed.TCPStore.__init__ = start


def _in_place_of(port: int) -> int:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return port and _agreed(port, free.getsockname()[1])


def _agreed(port: int, proposal: int) -> int:
    """The first of the run's processes to make the link decides."""
    link = Path(settings().folder, f"port-{port}")
    with suppress(FileExistsError):
        link.symlink_to(str(proposal))
    return int(link.readlink().name)
