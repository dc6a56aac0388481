"""Who a worker process is among those of its run."""

import json
import os
from dataclasses import asdict, dataclass, field

VARIABLE = "TRAINMARK_WORLD"
LOOPBACK = "127.0.0.1"  # the host of every peer, in a run on one node


@dataclass(frozen=True)
class World:
    rank: int = 0
    local_rank: int = 0  # among the processes of its node
    peers: list[str] = field(default_factory=list)  # HOST:PORT of each rank, if there are several

    @property
    def size(self) -> int:
        return len(self.peers) or 1

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def here(cls) -> "World":
        """As the launcher gave it. Workers that are started by hand may use TF_CONFIG."""
        if VARIABLE in os.environ:
            return cls(**json.loads(os.environ[VARIABLE]))
        given = json.loads(os.environ.get("TF_CONFIG", "{}"))
        rank = int(given.get("task", {}).get("index", 0))
        return cls(rank, peers=given.get("cluster", {}).get("worker", []))


def rank() -> int:
    return World.here().rank
