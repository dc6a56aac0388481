"""download_size.py LOCK: put first in the lock how much it downloads, by the sizes in uv.lock."""

import re
import sys
import tomllib
from pathlib import Path

from packaging.markers import Marker

PLATFORM = {
    "sys_platform": "linux",
    "platform_machine": "x86_64",
    "platform_python_implementation": "CPython",
    "implementation_name": "cpython",
    "python_version": "3.11",
    "python_full_version": "3.11.13",
}
WHEEL = re.compile(r"-(cp311-cp311|cp3\d+-abi3|[\w.]*py3-none)-(any|[\w.]*manylinux[\w.]*x86_64)\.")

lock = Path(sys.argv[1])
packages = tomllib.loads(Path(__file__).parents[1].joinpath("uv.lock").read_text())["package"]
sizes = {
    (each["name"], each["version"]): max(
        (wheel["size"] for wheel in each.get("wheels", []) if WHEEL.search(wheel["url"])), default=0
    )
    for each in packages
}
pins = re.findall(r"(?m)^([\w.-]+)==([^\s;]+) *(?:; ([^\\\n]*))?", text := lock.read_text())
wanted = [pin[:2] for pin in pins if not pin[2] or Marker(pin[2].strip()).evaluate(PLATFORM)]
megabytes = round(sum(sizes[pin] for pin in wanted) / 10**6)
lock.write_text(f"# {megabytes} MB to download on Linux x86-64\n{text}")
