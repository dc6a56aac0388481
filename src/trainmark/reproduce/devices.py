"""From the hardware profiles of another site to those of this machine."""

from collections.abc import Mapping
from typing import Any

from trainmark.machine.hardware import Hardware, lack
from trainmark.reproduce.kit import Kit
from trainmark.study.config import Device

# These lead to another site's machines, or describe its cards.
_OF_THE_SITE = ("slurm", "address", "python", "price_per_hour", "peak_tflops")
_LOCAL_IMAGE = ("/", ".", "~")


def map_devices(kit: Kit, chosen: Mapping[str, Device], here: Hardware) -> dict[str, str]:
    """Returns each profile's new name. It changes with the kind, or a CPU would pose as a GPU."""
    names, profiles = {}, {}
    for name, theirs in kit.config.get("devices", {}).items():
        if name in chosen:
            ours = chosen[name].model_dump(mode="json", exclude_defaults=True)
        else:
            ours = _portable(name, theirs, here, kit.notes)
        names[name] = name if ours["kind"] == theirs["kind"] else f"{ours['kind']}-for-{name}"[:64]
        profiles[names[name]] = ours
    kit.config["devices"] = profiles
    study, by_lower = kit.study, {old.lower(): new for old, new in names.items()}
    for selector in [study["grid"], *study.get("exclude", []), study.get("baseline") or {}]:
        if "device" in selector:
            selector["device"] = [by_lower.get(old.lower(), old) for old in selector["device"]]
    # A label such as "RTX 4090" is true only of the original's hardware.
    study["labels"] = {k: v for k, v in study.get("labels", {}).items() if k not in names}
    images = kit.config.get("images", {})
    if _is_a_file(images.get("base")):
        kit.notes.append(f"The base image {images.pop('base')} was a file there, and is not used.")
    return names


def _portable(
    name: str, theirs: dict[str, Any], here: Hardware, notes: list[str]
) -> dict[str, Any]:
    foreign = [key for key in theirs if key in _OF_THE_SITE]
    foreign += ["image"] * _is_a_file(theirs.get("image"))
    ours = {key: value for key, value in theirs.items() if key not in foreign}
    if foreign:
        notes.append(f"Device '{name}' runs without the other site's {', '.join(foreign)}.")
    if ours.get("threads", 0) > here.cpus:
        notes.append(f"Device '{name}' had {ours['threads']} threads, and has {here.cpus} here.")
        ours["threads"] = here.cpus
    return ours


def _is_a_file(image: str | None) -> bool:
    if image is None or "://" in image:
        return False
    return image.startswith(_LOCAL_IMAGE) or image.endswith((".sif", ".simg"))


def absent_hardware(kit: Kit, names: Mapping[str, str], here: Hardware) -> list[str]:
    """A sentence for each of `names` that this machine cannot run."""
    profiles = {
        old: Device.model_validate(kit.config["devices"][new]) for old, new in names.items()
    }
    return [
        f"Device '{name}' is not on this machine. {missing} To check its results on other "
        f"hardware, add --device {name}=PROFILE, such as {name}=cpu."
        for name, profile in profiles.items()
        if (missing := lack(profile.shape, profile.address, here))
    ]
