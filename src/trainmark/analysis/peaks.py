"""Model FLOPs utilization: a cell's rate as a share of its hardware's stated peak."""

import re
from typing import NamedTuple

from trainmark.analysis.load import CellRuns
from trainmark.records.manifest import Manifest


class Peak(NamedTuple):
    """Dense TFLOPS of one card. Where a datasheet states them with sparsity, they are halved."""

    name: str  # a pattern for the whole of the name that the driver gives
    float32: float
    tf32: float | None
    half: float  # with float32 accumulation, as training uses
    source: str


# Cards of one family differ by their form, so a name that is not listed gets no figure.
PEAKS = (
    Peak(r"Tesla V100-SXM2-\d+GB", 15.7, None, 125, "NVIDIA V100 datasheet"),
    Peak(r"Tesla V100-PCIE-\d+GB", 14, None, 112, "NVIDIA V100 datasheet"),
    Peak(r"Tesla T4", 8.1, None, 65, "NVIDIA T4 datasheet"),
    Peak(r"(NVIDIA )?A100(-\w+-\d+GB| 80GB PCIe)", 19.5, 156, 312, "NVIDIA A100 datasheet"),
    Peak(r"NVIDIA A10", 31.2, 62.5, 125, "NVIDIA A10 datasheet"),
    Peak(r"NVIDIA A30", 10.3, 82, 165, "NVIDIA A30 datasheet"),
    Peak(r"NVIDIA A40", 37.4, 74.8, 149.7, "NVIDIA A40 datasheet"),
    Peak(r"NVIDIA L4", 30.3, 60, 121, "NVIDIA L4 datasheet"),
    Peak(r"NVIDIA L40S", 91.6, 183, 362.05, "NVIDIA L40S datasheet"),
    Peak(r"NVIDIA H100 80GB HBM3", 67, 494.5, 989.5, "NVIDIA H100 datasheet, SXM"),
    Peak(r"NVIDIA H100 PCIe", 51, 378, 756.5, "NVIDIA H100 datasheet, PCIe"),
    Peak(r"NVIDIA H100 NVL", 60, 417.5, 835.5, "NVIDIA H100 datasheet, NVL"),
    Peak(r"NVIDIA H200", 67, 494.5, 989.5, "NVIDIA H200 datasheet, SXM"),
    Peak(r"NVIDIA H200 NVL", 60, 417.5, 835.5, "NVIDIA H200 datasheet, NVL"),
    Peak(r"NVIDIA B200", 75, 1125, 2250, "NVIDIA HGX B200 datasheet, an eighth of the board's"),
    Peak(r"NVIDIA GeForce RTX 3090", 35.6, 35.6, 71, "NVIDIA Ampere GA102 whitepaper"),
    Peak(r"NVIDIA GeForce RTX 4090", 82.6, 82.6, 165.2, "NVIDIA Ada whitepaper"),
)  # fmt: skip


def peak_tflops(hardware: str | None, precision: str) -> float | None:
    peak = next((peak for peak in PEAKS if re.fullmatch(peak.name, hardware or "")), None)
    return peak and {"float32": peak.float32, "tf32": peak.tf32}.get(precision, peak.half)


def utilization(flops_per_s: float | None, of: CellRuns, manifest: Manifest) -> float | None:
    if not flops_per_s or not of.replicas:
        return None
    stated = manifest.peak_tflops.get(of.cell.device, {}).get(of.cell.precision)
    peak = stated or peak_tflops(of.counted[0].record.machine.hardware, of.cell.precision)
    # A node's CPU replicas share its cores.
    devices = of.shape.nodes if of.shape.kind == "cpu" else of.replicas
    return flops_per_s / (peak * 1e12 * devices) if peak else None
