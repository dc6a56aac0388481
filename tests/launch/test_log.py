"""A log is clean after every write, however the task's output was cut up."""

import os

import pytest
from support.leaks import own_environment  # noqa: F401

from trainmark.launch.log import FilteredLog

pytestmark = pytest.mark.usefixtures("own_environment")
OUTPUT = (
    b"caf\xc3\xa9 \xff Zq7xMade4Up9Value\r50%\n"
    b"-----BEGIN PRIVATE KEY-----\nMIIEvMade4UpMIIEvMade4Up\nMade4Up=\n-----END PRIVATE KEY-----\n"
    b"no end of line Zq7xMade4Up9Value"
)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_secret_that_arrives_in_parts_is_still_withheld(tmp_path, size):
    os.environ["HF_TOKEN"] = "Zq7xMade4Up9Value"
    with (path := tmp_path / "log").open("a") as stream:
        log = FilteredLog(stream)
        for start in range(0, len(OUTPUT), size):
            os.write(log.unfiltered.fileno(), OUTPUT[start : start + size])
            log.catch_up()
        assert path.read_bytes() == b"caf\xc3\xa9 \xff WITHHELD\r50%\nWITHHELD\n"
        log.close()
    assert path.read_bytes().endswith(b"\nno end of line WITHHELD")


def test_nothing_of_a_long_output_is_lost(tmp_path):
    output = b"step 1\n" * 100_000 + b"." * 1_500_000 + b"end"
    with (path := tmp_path / "log").open("a") as stream:
        log = FilteredLog(stream)
        os.write(log.unfiltered.fileno(), output)
        log.close()
    assert path.read_bytes() == output
