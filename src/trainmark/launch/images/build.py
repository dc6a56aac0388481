"""Building an image once, and the description that says it is whole."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from trainmark.launch.images import build_apptainer, build_oci
from trainmark.launch.images.plan import ImagePlan
from trainmark.launch.images.steps import StepFailed
from trainmark.launch.runtimes.container import engine_program
from trainmark.launch.runtimes.task import Image
from trainmark.machine.environments import build_environment, digest_of, is_built
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically


class Builder(Protocol):
    """A module that knows one family of engines. A problem is a phrase, or None if all is well."""

    def start_problem(self, engine: str) -> str | None:
        """Whether it can start a container at all. Needs no image and no network."""

    def gpu_problem(self, engine: str) -> str | None: ...

    def plan_problem(self, plan: ImagePlan) -> str | None: ...

    def is_at_hand(self, plan: ImagePlan) -> bool:
        """The image, or its base, is on this machine."""

    def fetch_problem(self, plan: ImagePlan, seconds: float) -> str | None: ...

    def exists(self, image: Image) -> bool: ...

    def build(self, plan: ImagePlan, log: Path) -> Image: ...


BUILDERS: dict[str, Builder] = {
    "apptainer": build_apptainer,
    "singularity": build_apptainer,
    "podman": build_oci,
    "docker": build_oci,
}


def build_image(plan: ImagePlan, log: Path) -> Image:
    """Write `plan.description`. The engine's output is appended to `log`."""
    if plan.runtime != "host":
        engine_program(plan.runtime)
        if problem := BUILDERS[plan.runtime].plan_problem(plan):
            raise UserError(f"runtime: {plan.runtime} cannot make the image: {problem}.")
    log.parent.mkdir(parents=True, exist_ok=True)
    plan.folder.mkdir(parents=True, exist_ok=True)
    # Two studies may share a cache, and start together.
    with _unwinding_when_stopped(), FileLock(plan.folder / f".{plan.name}.lock"):
        try:
            image = (_on_host if plan.runtime == "host" else BUILDERS[plan.runtime].build)(
                plan, log
            )
        except StepFailed as failure:
            raise UserError(_explained(plan, str(failure), log)) from None
        write_atomically(plan.description, json.dumps(asdict(image), indent=2) + "\n")
    return image


def _on_host(plan: ImagePlan, log: Path) -> Image:
    folder = plan.folder / plan.name
    build_environment(folder, plan.lock, log, plan.requirements, cpu_builds=plan.cpu_builds)
    return Image("host", str(folder), digest_of(folder))


def forget_if_gone(plan: ImagePlan) -> None:
    """Delete a description whose image was pruned or moved, so that the workflow makes it again."""
    try:
        image = Image.read(plan.description)
        on_host = plan.runtime == "host"
        usable = (
            is_built(Path(image.reference)) if on_host else BUILDERS[plan.runtime].exists(image)
        )
    except FileNotFoundError:
        return
    except (ValueError, TypeError):
        usable = False
    if not usable:
        plan.description.unlink(missing_ok=True)


@contextmanager
def _unwinding_when_stopped() -> Iterator[None]:
    """Python would die on the spot, and leave the engine building and its files behind."""

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    stops = (signal.SIGTERM, signal.SIGHUP)
    fatal = [number for number in stops if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _explained(plan: ImagePlan, cause: str, log: Path) -> str:
    if plan.flavour:
        what = f"build the {plan.flavour} image on {plan.source}"
        keys = "images.requirements, images.base" if plan.requirements else "images.base"
    else:
        what, keys = f"fetch the image {plan.source}", "the profile's image"
    return (
        f"{plan.runtime} could not {what}: {cause}. "
        f"Check {keys} and the network, or set runtime: host. The whole output is in {log}"
    )
