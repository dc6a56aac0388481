"""What a named model needs from a hub. It is fetched once, as compute nodes may be offline."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from trainmark.machine.environments import make_importable
from trainmark.spec.errors import UserError, cannot_fetch
from trainmark.spec.files import file_digest
from trainmark.spec.run import Library

WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_DIGESTS = ".digests"


def fetched(
    library: Library, name: str, pretrained: bool, cache: Path, weights: bool = True
) -> tuple[Path, list[str]]:
    """The model's folder in the cache, and the digests of its files."""
    kind = "weights" if pretrained and weights else "config"
    kind += "-and-processor" * (pretrained and library == "transformers")
    folder = cache.absolute() / "models" / re.sub(r"[^\w.-]", "--", f"{library}-{kind}-{name}")
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch, "model")).mkdir()
            if library != "transformers":  # only the library knows where its weights are
                make_importable(library, "pytorch", cache)
            elif "/" not in name:
                make_importable(library, "transformers", cache)
            try:
                if pretrained and not weights:
                    _from_the_hub(name, ["config.json", *PROCESSORS], made)
                else:
                    _FETCHERS[library](name, pretrained, made)
            except (OSError, ValueError, RuntimeError) as error:
                raise UserError(f"{library}: {cannot_fetch(name, error)}") from error
            files = sorted(path for path in made.iterdir() if path.is_file())
            (made / _DIGESTS).write_text(" ".join(map(file_digest, files)))
            if not folder.is_dir():  # unless another process fetched it meanwhile
                made.rename(folder)
    return folder, (folder / _DIGESTS).read_text().split()


def _from_transformers(name: str, pretrained: bool, folder: Path) -> None:
    if "/" not in name and not pretrained:
        from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

        if name in CONFIG_MAPPING_NAMES:  # an architecture, which needs no download
            (folder / "config.json").write_text(json.dumps({"model_type": name}))
            return
    _from_the_hub(name, ["config.json", *(WEIGHTS + PROCESSORS if pretrained else ())], folder)


def _from_timm(name: str, pretrained: bool, folder: Path) -> None:
    import timm

    known = timm.get_pretrained_cfg(name)
    if not (known and known.hf_hub_id):
        raise ValueError("timm lists no weights for it")
    _from_the_hub(known.hf_hub_id, ["model.safetensors"], folder)


def _from_torchvision(name: str, pretrained: bool, folder: Path) -> None:
    import pooch
    from torchvision.models import get_model_weights

    pooch.retrieve(get_model_weights(name).DEFAULT.url, None, "weights.pth", folder)


def _from_the_hub(repository: str, patterns: list[str], folder: Path) -> None:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    files = []
    try:
        hf_hub_download(repository, patterns[0], local_dir=folder, dry_run=True)
        if patterns[1:]:
            with disable_progress_bars():
                files = snapshot_download(
                    repository, allow_patterns=patterns, local_dir=folder, dry_run=True
                )
            _check_room(repository, sum(file.file_size or 0 for file in files), folder)
        hf_hub_download(repository, patterns[0], local_dir=folder)
    except GatedRepoError as error:
        raise UserError(
            f"'{repository}' is gated. Accept its terms on its page of the hub, and set HF_TOKEN "
            "to a token of that account."
        ) from error
    if any(file.filename != patterns[0] for file in files):
        snapshot_download(repository, allow_patterns=patterns[1:], local_dir=folder)
    if WEIGHTS[0] in patterns and not any(folder.glob("*.safetensors")):
        raise ValueError("it has no weights in the safetensors format")


def _check_room(repository: str, size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"'{repository}' needs {size / 1e9:,.1f} GB in the cache, and only {free / 1e9:,.1f} "
            "GB are free. Free some space, or set `cache:` to a folder on a larger disk."
        )


_FETCHERS: dict[Library, Callable[[str, bool, Path], None]] = {
    "transformers": _from_transformers,
    "timm": _from_timm,
    "torchvision": _from_torchvision,
}
