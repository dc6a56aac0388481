"""What the vendors state of their cards. MFU and forecasts both read this table."""

import re
from typing import NamedTuple

from trainmark.spec.errors import UserError, suggestion


class Card(NamedTuple):
    """Its rates are dense TFLOPS. Where a datasheet states them with sparsity, they are halved."""

    name: str  # as the driver gives it
    generation: str
    memory_gib: float  # less the sixteenth that ECC takes from GDDR memory where it is on
    memory_gb_per_s: float
    link_gb_per_s: float  # to the other cards of its node, in one direction
    float32: float | None
    tf32: float | None
    half: float | None  # with float32 accumulation, as training uses
    source: str  # of all its figures
    also_called: str = ""

    def tflops(self, precision: str) -> float | None:
        return {"float32": self.float32, "tf32": self.tf32}.get(precision, self.half)

    @property
    def is_before_ampere(self) -> bool:
        """Then it has no bfloat16, no TF32 and no flash attention."""
        return self.generation in ("volta", "turing")


_V100, _A100, _H100, _H200 = (
    f"NVIDIA {name} datasheet" for name in ("V100", "A100", "H100", "H200")
)
# Cards of one family differ by their form. A PCIe card's link is its slot, with no NVLink bridge.
CARDS = (
    Card("Tesla T4", "turing", 15, 300, 16, 8.1, None, 65, "NVIDIA T4 datasheet", "16GB"),
    Card("Tesla V100-SXM2-16GB", "volta", 16, 900, 150, 15.7, None, 125, _V100, "SXM"),
    Card("Tesla V100-SXM2-32GB", "volta", 32, 900, 150, 15.7, None, 125, _V100, "SXM"),
    Card("Tesla V100-PCIE-16GB", "volta", 16, 900, 16, 14, None, 112, _V100),
    Card("Tesla V100-PCIE-32GB", "volta", 32, 900, 16, 14, None, 112, _V100),
    Card("NVIDIA A100-SXM4-40GB", "ampere", 40, 1555, 300, 19.5, 156, 312, _A100, "SXM"),
    Card("NVIDIA A100-SXM4-80GB", "ampere", 80, 2039, 300, 19.5, 156, 312, _A100, "SXM"),
    Card("NVIDIA A100-PCIE-40GB", "ampere", 40, 1555, 32, 19.5, 156, 312, _A100),
    Card("NVIDIA A100 80GB PCIe", "ampere", 80, 1935, 32, 19.5, 156, 312, _A100),
    Card("NVIDIA A10", "ampere", 22.5, 600, 32, 31.2, 62.5, 125, "NVIDIA A10 datasheet", "24GB"),
    Card("NVIDIA A10G", "ampere", 22.5, 600, 32, 35, 35, 70, "NVIDIA A10G datasheet", "24GB"),
    Card("NVIDIA A30", "ampere", 24, 933, 32, 10.3, 82, 165, "NVIDIA A30 datasheet", "24GB"),
    Card("NVIDIA A40", "ampere", 45, 696, 32, 37.4, 74.8, 149.7, "NVIDIA A40 datasheet", "48GB"),
    Card("NVIDIA RTX A6000", "ampere", 48, 768, 32, 38.7, 77.4, 154.8,
         "NVIDIA Ampere GA102 whitepaper", "48GB"),
    Card("NVIDIA L4", "ada", 22.5, 300, 32, 30.3, 60, 121, "NVIDIA L4 datasheet", "24GB"),
    Card("NVIDIA L40S", "ada", 45, 864, 32, 91.6, 183, 362.05, "NVIDIA L40S datasheet", "48GB"),
    Card("NVIDIA H100 80GB HBM3", "hopper", 80, 3350, 450, 67, 494.5, 989.5, _H100, "SXM SXM5"),
    Card("NVIDIA H100 PCIe", "hopper", 80, 2000, 64, 51, 378, 756.5, _H100, "80GB"),
    Card("NVIDIA H100 NVL", "hopper", 94, 3900, 64, 60, 417.5, 835.5, _H100, "94GB"),
    Card("NVIDIA H200", "hopper", 141, 4800, 450, 67, 494.5, 989.5, _H200, "SXM SXM5 141GB"),
    Card("NVIDIA H200 NVL", "hopper", 141, 4800, 64, 60, 417.5, 835.5, _H200, "141GB"),
    Card("NVIDIA B200", "blackwell", 180, 7700, 900, 75, 1125, 2250,
         "NVIDIA HGX B200 datasheet, an eighth of the board's", "SXM 180GB"),
    Card("NVIDIA GeForce RTX 3090", "ampere", 24, 936, 32, 35.6, 35.6, 71,
         "NVIDIA Ampere GA102 whitepaper", "24GB"),
    Card("NVIDIA GeForce RTX 4090", "ada", 24, 1008, 32, 82.6, 82.6, 165.2,
         "NVIDIA Ada whitepaper", "24GB"),
    Card("NVIDIA GeForce RTX 5090", "ada", 32, 1792, 64, 104.8, 104.8, 209.5,
         "NVIDIA RTX Blackwell whitepaper", "32GB"),  # whose tensor cores work as Ada's do
    Card("AMD Instinct MI300X", "cdna3", 192, 5300, 448, 163.4, 653.7, 1307.4,
         "AMD Instinct MI300X data sheet, with its seven links together", "OAM 192GB"),
)  # fmt: skip


def _words(name: str) -> set[str]:
    spaced = re.sub(r"\brtx(?=\d)", "rtx ", re.sub(r"(?<=\d) gb\b", "gb", name.lower()))
    return set(re.findall(r"[a-z\d]+", spaced)) - {"nvidia", "tesla", "geforce", "amd", "instinct"}


def _matching(name: str) -> list[Card]:
    words = _words(name)
    exact = [card for card in CARDS if words == _words(card.name)]
    return exact or [c for c in CARDS if words and words <= _words(f"{c.name} {c.also_called}")]


def card_of(hardware: str | None) -> Card | None:
    """The card that a driver reported, if it is listed."""
    found = _matching(hardware or "")
    return found[0] if len(found) == 1 else None


def card_named(name: str) -> Card:
    """From enough of its name to tell."""
    if len(found := _matching(name)) == 1:
        return found[0]
    if found:
        raise UserError(f"'{name}' may be {' or '.join(card.name for card in found)}. Say which.")
    known = [re.sub(r"^(NVIDIA|Tesla|AMD Instinct) (GeForce )?", "", card.name) for card in CARDS]
    raise UserError(
        f"there is no card '{name}' in the table. {suggestion(name, known)} To describe another, "
        "give its name, memory_gb, memory_gb_per_s, link_gb_per_s and tflops."
    )
