"""What the builders share: calling an engine, and the folders that the recipes are given."""

import os
import re
import shlex
import shutil
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from trainmark.launch.images.plan import RECIPES, ImagePlan
from trainmark.launch.runtimes.task import inherited
from trainmark.machine import programs

# Sites set these for every container, and a build fails if its base lacks one of the folders.
_SITE_MOUNTS = re.compile(r"(APPTAINER|SINGULARITY)_(BIND|BINDPATH|MOUNT)")
_PIP_SETTINGS = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_DEFAULT_TIMEOUT"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)
_CERTIFICATES = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
# What a trial container borrows from the host, so that it needs no image.
_HOST_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/nix")


class StepFailed(Exception):
    """The message is the line of the engine's output that best tells why."""


@dataclass(frozen=True)
class Answer:
    ok: bool
    text: str

    @property
    def problem(self) -> str | None:
        return None if self.ok else cause(self.text)


def ask(
    argv: Sequence[str],
    *,
    seconds: float = 60,
    settings: Mapping[str, str] = {},
    enough: Callable[[], bool] = lambda: False,
) -> Answer:
    """The output if it succeeds, or else its errors. It is cut short, as a success, by `enough`."""
    reply = programs.ask(argv, seconds=seconds, environment=_with(settings), enough=enough)
    return Answer(reply.ok, reply.output if reply.ok else reply.errors)


def step(
    argv: Sequence[str], log: Path, *, cwd: Path | None = None, settings: Mapping[str, str] = {}
) -> None:
    with log.open("ab+", buffering=0) as stream:
        stream.write(f"$ {shlex.join(argv)}\n".encode())
        start = stream.tell()
        options = {"env": _with(settings), "cwd": cwd, "stdout": stream, "stderr": stream}
        with programs.started(argv, **options) as process:
            try:
                status = process.wait()
            finally:
                _fail_from_within(process)
        if status:
            raise StepFailed(cause(programs.contents(stream, start)))


def _fail_from_within(process: subprocess.Popen[bytes]) -> None:
    """Kill what an engine runs, so that it gives up by itself.

    Podman tidies up after a step that fails. If it is signalled instead, the step runs on and
    its containers stay.
    """
    deadline = time.monotonic() + programs.GRACE_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                if not child.children() and child.name() not in ("podman", "runc", "crun"):
                    child.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)


def cause(output: str) -> str:
    """pip's own error if there is one: the engine's last line only says that a step failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    own = [line for line in lines if re.match(r"(#\d+ [\d.]+ )?ERROR: \S", line)]
    errors = [line for line in lines if re.match(r"(?i)error|fatal|cannot", line)]
    line = (own[:1] or errors[-1:] or lines[-1:] or ["it gave no reason"])[0]
    line = re.sub(r"(?i)^(#\d+ [\d.]+ )?(error|fatal):\s*", "", line).rstrip(".")
    return line if len(line) <= 240 else f"{line[:120]} ... {line[-115:]}"


def _with(settings: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _SITE_MOUNTS.fullmatch(name)}
    return kept | dict(settings)


@contextmanager
def build_context(plan: ImagePlan) -> Iterator[Path]:
    """A private folder, since pip.env may hold an index's password."""
    with TemporaryDirectory(prefix="trainmark-build-") as name:
        folder = Path(name)
        for recipe in RECIPES.glob("[!.]*"):
            shutil.copyfile(recipe, folder / recipe.name)
        (folder / "locked.txt").write_bytes(plan.lock.encode())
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
