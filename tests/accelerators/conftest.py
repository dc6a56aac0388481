import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from trainmark.paths import ASSETS


@pytest.fixture(scope="session")
def with_cuda_build():
    """The environment in which Python finds a package of a CUDA lock, but no NVIDIA library."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the CUDA builds are for Linux on x86-64")

    def environment(lock, names, same_version_as):
        pins = [f"{name}=={version(same_version_as)}" for name in names]
        assert all(pin in (ASSETS / "envs" / lock).read_text() for pin in pins)
        folder = Path(sys.prefix, "cuda-builds", pins[0])
        if not folder.exists():
            partial = folder.with_name(f"partial-{os.getpid()}")
            uv = shutil.which("uv", path=Path(sys.executable).parent)
            options = ["--quiet", "--no-deps", "--compile-bytecode", "--python", sys.executable]
            subprocess.run([uv, "pip", "install", *options, "--target", partial, *pins], check=True)
            partial.rename(folder)
        paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}

    return environment
