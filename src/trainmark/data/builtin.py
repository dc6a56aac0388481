"""The datasets that trainmark knows by name, and where their files come from."""

from dataclasses import dataclass
from pathlib import Path

from trainmark.paths import ASSETS
from trainmark.spec.run import DataSpec

_KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_TORONTO = "https://www.cs.toronto.edu/~kriz/"

# These stand for the data in the hashes of stored runs, so they never change. The first two are
# digests of decoded content; the others are those of the published archives.
_SAMPLE = "6047162623061d080a6bcc28f91a91714e172e94442f1ebe39baaa7c07455e53"
_FASHION = "cfd7f168d4b892159927410ac73d2b7335af2d264d3e3b68196c5c94c3e9d5b8"
_MNIST = "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
_CIFAR = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
_CIFAR_BINARY = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"

_FASHION_FILES = {
    "train-images-idx3": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}


@dataclass(frozen=True)
class Download:
    file: str
    sha256: str
    mirrors: tuple[str, ...]  # each ends in a slash


@dataclass(frozen=True)
class Builtin:
    spec: DataSpec
    embedded: Path | None = None
    downloads: tuple[Download, ...] = ()
    archives: tuple[str, ...] = ()  # SHA-256 of each file known to hold exactly this data


BUILTINS = {
    builtin.spec.name: builtin
    for builtin in (
        Builtin(
            DataSpec("fashion-mnist-sample", _SAMPLE, (28, 28, 1), 10, 3_000, 1_000),
            embedded=ASSETS / "resources" / "fashion-mnist-sample.npz",
        ),
        Builtin(
            DataSpec("fashion-mnist", _FASHION, (28, 28, 1), 10, 60_000, 10_000),
            downloads=tuple(
                Download(f"{part}-ubyte.gz", sha256, (_KERAS,))
                for part, sha256 in _FASHION_FILES.items()
            ),
        ),
        Builtin(
            DataSpec("mnist", _MNIST, (28, 28, 1), 10, 60_000, 10_000),
            downloads=(Download("mnist.npz", _MNIST, (_KERAS,)),),
            archives=(_MNIST,),
        ),
        Builtin(
            DataSpec("cifar-10", _CIFAR, (32, 32, 3), 10, 50_000, 10_000),
            downloads=(Download("cifar-10-python.tar.gz", _CIFAR, (_KERAS, _TORONTO)),),
            archives=(_CIFAR, _CIFAR_BINARY),
        ),
    )
}
