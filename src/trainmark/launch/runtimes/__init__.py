"""Where a task's Python runs: on the host, or in a container. Standard library only.

`launch.process` starts and stops a task; `launch.images.choice` chooses the runtime.
"""

from trainmark.launch.runtimes.apptainer import Apptainer
from trainmark.launch.runtimes.host import Host
from trainmark.launch.runtimes.oci import Oci
from trainmark.launch.runtimes.task import Runtime

# In the order that `runtime: auto` prefers.
RUNTIMES: tuple[Runtime, ...] = (
    Apptainer("apptainer"),
    Apptainer("singularity"),
    Oci("podman"),
    Oci("docker"),
    Host(),
)


def runtime_named(name: str) -> Runtime:
    return {runtime.name: runtime for runtime in RUNTIMES}[name]
