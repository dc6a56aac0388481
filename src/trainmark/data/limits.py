"""How much a file may declare. Both limits are far above any real use."""

import shutil
from pathlib import Path

from trainmark.spec.errors import UserError

MAX_BYTES = 256 * 10**9
MAX_FILES = 5_000_000


def check_size(what: str, size: int, folder: Path | None = None) -> None:
    """Refuse `size` bytes before any is read; with `folder`, also if they would not fit there."""
    if size > MAX_BYTES:
        raise UserError(
            f"{what} declares {size // 10**9:,} GB, and the limit is {MAX_BYTES // 10**9} GB. "
            "If it is not damaged, use a part of it."
        )
    if folder and size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{what} needs {size / 1e9:,.1f} GB in the cache, and only {free / 1e9:,.1f} GB are "
            "free. Free some space, or set `cache:` to a folder on a larger disk."
        )


def check_count(what: str, files: int) -> None:
    if files > MAX_FILES:
        raise UserError(f"{what} has over {MAX_FILES:,} files, the limit. Use a part of it.")
