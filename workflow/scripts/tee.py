"""tee.py LOG: as `tee`, but the log gets no secret and no home path."""

import sys
from pathlib import Path

from trainmark.spec.secrets import known_secrets

with Path(sys.argv[1]).open("wb") as log:
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
        text = known_secrets().filtered(line.decode(errors="surrogateescape"))
        log.write(text.encode(errors="surrogateescape"))
