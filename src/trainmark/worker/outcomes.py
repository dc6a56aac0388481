"""The ways in which a run ends early, and the status and reason that each gets."""

import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from trainmark.job import Job
from trainmark.records.record import Status
from trainmark.spec.cell import Cell
from trainmark.spec.errors import UserError
from trainmark.spec.run import Shape

# As the frameworks, the CUDA and HIP runtimes, cuBLAS, cuDNN and NCCL each word it.
_OUT_OF_MEMORY = re.compile(
    r"ResourceExhaustedError|RESOURCE_EXHAUSTED|OutOfMemory|(?i:out[ _]of[ _]memory)"
    r"|_ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation|Failed to CUDA (host |c|m)alloc"
    r"|Dst tensor is not initialized|can't allocate memory|bad_alloc|\bMemoryError\("
)
# PyTorch drops each of cuDNN's plans whose workspace does not fit, and says this when none is left.
# It says the same where cuDNN has no kernel for a convolution.
_NO_PLAN = re.compile(r"was unable to find an engine|Unable to find a valid cuDNN algorithm")
# TensorFlow calls these an exhausted resource too.
_NOT_MEMORY = re.compile(r"No space left on device|Disk quota exceeded|Too many open files")
_ON_HOST = re.compile(
    r"by allocator (cpu|mklcpu|gpu_host)|DefaultCPUAllocator|HOST_ALLOC|host alloc|bad_alloc"
)
_NO_KERNEL = re.compile(r"No OpKernel was registered|Could not find device for node")
_NO_CUDNN = {
    "use_cudnn=True was specified": "cuDNN cannot run this recurrent layer's settings or its mask.",
    "right-padded sequences, while using cuDNN": (
        "cuDNN takes only masks that pad on the right, and this data has others. "
        "Set rnn_kernel: generic."
    ),
}
_NO_XLA_KERNEL = re.compile(r"No registered '(\w+)' OpKernel for '?XLA_")
_NOT_TRACEABLE = {
    "`merge_call` called while defining a new graph": "synchronizes the replicas",
    "must be a compile-time constant": "has a shape that depends on the data",
    "TracerArrayConversionError": "hands its tensors to NumPy",
    "TracerBoolConversionError": "branches on the data",
    "ConcretizationTypeError": "needs the data's values in Python",
    "NonConcreteBooleanIndexError": "has a shape that depends on the data",
}
# What TensorFlow and Keras put before the cause: headings, and the stack that made the op.
_PREAMBLE = re.compile(
    r"Graph execution error:|Exception encountered when calling|in user code:|Detected at node"
    r"|<stack traces unavailable>|\d+ root error\(s\) found|Could not automatically infer"
    r"|backend='\w+' raised:|\s+File |$"
)
_DECORATION = re.compile(r"\x1b\[\d+m|\{\{function_node [^}]*\}\} ?")


class Unsupported(Exception):
    """The combination cannot exist on this hardware or with this network."""


class Stalled(UserError):
    """A user's script has made no progress for too long."""


class Interrupted(Exception):
    """SIGTERM arrived, and a checkpoint has been saved."""


def require_devices(cell: Cell, shape: Shape, found: int, why: Callable[[], str] = str) -> None:
    """`why` asks the framework what it could not load."""
    if found < (wanted := shape.replicas or 1):
        cause = "" if found else why()
        raise UserError(
            f"Given less hardware than asked: {cell.framework} sees {found} of {wanted} "
            f"{shape.kind.upper()}s. {cause}".strip()
        )


def require_capability(cell: Cell, accelerator: str | None, major: int) -> None:
    if major < 8 and cell.precision in ("tf32", "mixed_bfloat16", "bfloat16"):
        raise Unsupported(f"{accelerator} has no {cell.precision}; it needs compute capability 8.")


def tells_of_no_memory(text: str) -> bool:
    if _NO_PLAN.search(text) and not _gpu_has_room():
        return True
    return bool(_OUT_OF_MEMORY.search(text)) and not _NOT_MEMORY.search(text)


def _gpu_has_room() -> bool:
    """The least workspace is about as large as the operands, so half of a card would hold it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not (cuda and cuda.is_initialized()):
        return False
    try:
        free, total = cuda.mem_get_info()
    except RuntimeError:  # an earlier fault has broken the context, and memory is not the cause
        return True
    return free > total / 2 and not cuda.memory_stats().get("num_ooms")


def verdict_on(error: Exception, job: Job) -> tuple[Status, str]:
    if isinstance(error, Unsupported):
        return "unsupported", str(error)
    if isinstance(error, Stalled):
        return "timeout", str(error)
    if isinstance(error, UserError):
        return "failed", str(error)
    name, text = type(error).__name__, _with_causes(error)
    summary = f"{name}: {cause_in(str(error))}"
    if isinstance(error, MemoryError):
        return "oom", f"Out of host memory ({summary})."
    if tells_of_no_memory(text):
        on_host = job.spec.shape.kind == "cpu" or _ON_HOST.search(text)
        return "oom", f"Out of {'host' if on_host else 'device'} memory ({name})."
    if job.spec.cell.precision != "float32" and _NO_KERNEL.search(text):
        return "unsupported", f"An op has no {job.spec.cell.precision} kernel here ({summary})."
    if reason := next((reason for sign, reason in _NO_CUDNN.items() if sign in text), None):
        return "unsupported", reason
    if job.spec.cell.jit and (obstacle := _not_compilable(error, text)):
        return "unsupported", f"XLA cannot compile {obstacle}."
    return "failed", f"{_place_in_users_code(error, job.source)}{summary}"


def _not_compilable(error: Exception, text: str) -> str | None:
    """The op, or else the innermost layer."""
    if op := _NO_XLA_KERNEL.search(text):
        return f"the op {op[1]}"
    if not (sign := next((what for sign, what in _NOT_TRACEABLE.items() if sign in text), None)):
        return None
    calls = (f for f, _ in traceback.walk_tb(error.__traceback__) if f.f_code.co_name == "call")
    layers = [type(frame.f_locals["self"]).__name__ for frame in calls if "self" in frame.f_locals]
    layers += re.findall(r"when calling (\w+)\.call", text)
    return f"the layer {layers[-1]}, which {sign}" if layers else f"this model, which {sign}"


def _with_causes(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}\n{_with_causes(error.__cause__)}" if error else ""


def cause_in(message: str) -> str:
    lines = _DECORATION.sub("", message).splitlines()
    telling = (line for line in lines if not _PREAMBLE.match(line) and not line.startswith("    "))
    return next(telling, message.strip().rpartition("\n")[2]).strip()[:300]


def _place_in_users_code(error: Exception, source: str | None) -> str:
    if source is None:
        return ""
    root = Path(source) if Path(source).is_dir() else Path(source).parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_relative_to(root):
            inside = file.relative_to(root).parts
            if "site-packages" not in inside and "trainmark" not in inside:
                return f"{file}, line {frame.lineno}: "
    return ""
