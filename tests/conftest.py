import os
import signal

import pytest
from support.workers import Workers

# A shell's background jobs ignore SIGINT, and so would every process that a test sends Ctrl-C to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Several tests run at once, and idle threads would spin on the cores that the others need.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    return Workers(tmp_path_factory.mktemp("workers"))
