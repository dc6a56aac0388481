"""The folders that the recipes in containers/ are given."""

import os
import re
import shlex
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from trainmark.launch.containers.images import LOCKS, RECIPES, ImagePlan
from trainmark.launch.containers.steps import ask
from trainmark.launch.runtimes.environment import inherited

_PIP_SETTINGS = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)
_CERTIFICATES = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
# What a trial container borrows from the host, so that it needs no image.
_HOST_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/nix")


@contextmanager
def build_context(plan: ImagePlan) -> Iterator[Path]:
    """A private folder, since pip.env may hold an index's password."""
    with TemporaryDirectory(prefix="trainmark-build-") as name:
        folder = Path(name)
        for recipe in RECIPES.glob("[!.]*"):
            shutil.copyfile(recipe, folder / recipe.name)
        shutil.copyfile(LOCKS / f"{plan.flavour}.txt", folder / "locked.txt")
        (folder / "extra.txt").write_bytes(plan.requirements.encode())
        bundles = [Path(os.environ[name]) for name in _CERTIFICATES if name in os.environ]
        bundle = next(filter(Path.is_file, bundles), None)
        (folder / "ca.pem").write_bytes(bundle.read_bytes() if bundle else b"")
        settings = inherited(_PIP_SETTINGS).items()
        exports = [f"export {name}={shlex.quote(value)}\n" for name, value in settings]
        (folder / "pip.env").write_text("".join(exports))
        yield folder


@contextmanager
def trial_root() -> Iterator[tuple[Path, list[Path]]]:
    """An empty root, and the host's folders with which /bin/sh runs in it."""
    borrowed = [Path(folder) for folder in _HOST_SYSTEM if Path(folder).is_dir()]
    with TemporaryDirectory(prefix="trainmark-trial-", ignore_cleanup_errors=True) as name:
        for folder in [*map(str, borrowed), "/dev", "/etc", "/proc", "/sys", "/tmp", "/var/tmp"]:
            Path(name + folder).mkdir(parents=True)
        yield Path(name), borrowed


@contextmanager
def shell_archive() -> Iterator[Path]:
    """The host's /bin/sh as an image. Unlike in `trial_root`, a driver can be added to its /usr."""
    libraries = re.findall(r"(/\S+) \(0x", ask(["/bin/sh", "-c", "ldd /bin/sh"]).text)
    with TemporaryDirectory(prefix="trainmark-trial-") as name:
        path = Path(name, "root.tar")
        with tarfile.open(path, "w", dereference=True) as archive:
            for file in ("/bin/sh", *libraries):
                archive.add(file)
            archive.add("/etc", recursive=False)  # for the linker's cache, which the driver joins
        yield path
