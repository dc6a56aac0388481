"""Apptainer's images: one .sif file, or for an ordinary user the base and a folder of packages."""

import hashlib
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from trainmark.launch.images.plan import ImagePlan
from trainmark.launch.images.steps import ask, build_context, step, trial_root
from trainmark.launch.runtimes.apptainer import ISOLATION
from trainmark.launch.runtimes.container import VENV, Mount
from trainmark.launch.runtimes.task import Image
from trainmark.spec.files import file_digest


def start_problem(engine: str) -> str | None:
    with trial_root() as (root, borrowed):
        mounts = [Mount(folder, folder).option for folder in borrowed]
        return ask([engine, "exec", *ISOLATION, *mounts, str(root), "/bin/sh", "-c", ":"]).problem


def plan_problem(plan: ImagePlan) -> str | None:
    """Apptainer reads every kind of source."""
    return None


def gpu_problem(engine: str) -> str | None:
    """--nv needs only the driver."""
    return None


def exists(image: Image) -> bool:
    return all(Path(path).exists() for path in (image.reference, image.packages) if path)


def is_at_hand(plan: ImagePlan) -> bool:
    return plan.source_is_path or _finished(plan) is not None


def fetch_problem(plan: ImagePlan, seconds: float) -> str | None:
    """Apptainer cannot ask for a manifest alone, so this pulls until the first bytes arrive."""
    with TemporaryDirectory(prefix="trainmark-trial-", ignore_cleanup_errors=True) as name:
        cache = Path(name, "cache")
        settings = {f"{engine}_CACHEDIR": str(cache) for engine in ("APPTAINER", "SINGULARITY")}
        settings |= {f"{engine}_TMPDIR": name for engine in ("APPTAINER", "SINGULARITY")}
        return ask(
            [plan.runtime, "build", f"{name}/trial.sif", _address(plan)],
            seconds=seconds,
            settings=settings,
            enough=lambda: any(cache.glob("**/blobs/sha256/*")) or any(cache.glob("*/oras/*")),
        ).problem


def build(plan: ImagePlan, log: Path) -> Image:
    if plan.source_is_path and not plan.flavour:
        return _described(plan, Path(plan.source), None)
    if not (parts := _finished(plan)):
        folder = _folder(plan)
        partial = folder.with_name(f".{plan.name}.partial")
        for remains in (folder, partial):
            shutil.rmtree(remains, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            _fill(partial, plan, log)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        parts = _parts(folder, plan)
    return _described(plan, *parts)


def _fill(folder: Path, plan: ImagePlan, log: Path) -> None:
    if plan.flavour and os.geteuid() == 0:
        _build_from_recipe(folder / "image.sif", plan, log)
        return
    if not plan.source_is_path:
        # Without FUSE, an ordinary user's .sif would be unpacked again for every run.
        mountable = os.geteuid() == 0 or os.access("/dev/fuse", os.R_OK | os.W_OK)
        target = [f"{folder}/image.sif"] if mountable else ["--sandbox", f"{folder}/image"]
        step([plan.runtime, "build", "--fix-perms", *target, _address(plan)], log)
    if plan.flavour:
        _install_beside(_parts(folder, plan)[0], folder / "packages", plan, log)


def _build_from_recipe(target: Path, plan: ImagePlan, log: Path) -> None:
    bootstrap, _, source = _address(plan).rpartition("://")
    with build_context(plan) as context:
        # Filled in here, since older engines have no --build-arg.
        recipe = context / "apptainer.def"
        text = recipe.read_text().replace("{{ BOOTSTRAP }}", bootstrap or "localimage")
        recipe.write_text(text.replace("{{ FROM }}", source))
        site = Mount(context, Path("/mnt")).option
        step([plan.runtime, "build", site, str(target), recipe.name], log, cwd=context)


def _install_beside(base: Path, packages: Path, plan: ImagePlan, log: Path) -> None:
    packages.mkdir()
    with build_context(plan) as context, TemporaryDirectory(dir=packages.parent) as scratch:
        mounts = [Mount(context, Path("/mnt")), Mount(packages, VENV, writable=True)]
        enter = [plan.runtime, "exec", *ISOLATION, f"--workdir={scratch}"]
        enter += [*(mount.option for mount in mounts), str(base), "env", "HOME=/tmp"]
        for stage in ("locked", "extra"):
            step([*enter, "sh", "/mnt/install.sh", stage, f"/mnt/{stage}.txt"], log)


def _address(plan: ImagePlan) -> str:
    return plan.source if plan.source_is_path or "://" in plan.source else f"docker://{plan.source}"


def _folder(plan: ImagePlan) -> Path:
    return plan.folder / plan.name


def _parts(folder: Path, plan: ImagePlan) -> tuple[Path, Path | None]:
    """The root file system, and the packages if they are not in it."""
    packages = folder / "packages"
    return next(folder.glob("image*"), Path(plan.source)), packages if packages.is_dir() else None


def _finished(plan: ImagePlan) -> tuple[Path, Path | None] | None:
    root, packages = _parts(_folder(plan), plan)
    built_in = root.parent == _folder(plan) and (root.is_file() or not plan.flavour)
    return (root, packages) if built_in or (packages and root.exists()) else None


def _described(plan: ImagePlan, root: Path, packages: Path | None) -> Image:
    if root.is_file() and not packages:
        return Image(plan.runtime, str(root), f"sha256:{file_digest(root)}")
    digest = hashlib.sha256()
    for top in filter(None, (root, packages)):
        for path in [top] if top.is_file() else sorted(top.rglob("*")):
            digest.update(os.fsencode(f"{path.relative_to(top)}\0{_content(path)}\0"))
    return Image(
        plan.runtime, str(root), f"sha256:{digest.hexdigest()}", str(packages) if packages else None
    )


def _content(path: Path) -> str:
    if path.is_symlink():
        return str(path.readlink())
    # What the user cannot read, a run cannot read either.
    return file_digest(path) if path.is_file() and os.access(path, os.R_OK) else ""
