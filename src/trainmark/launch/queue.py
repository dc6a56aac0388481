"""The files through which one invocation instructs its jobs, and they report back.

They lie under a token that is new each time, so no receipt of an earlier invocation counts.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from trainmark.data.datasets import data_folder
from trainmark.launch.containers.build import forget_if_gone
from trainmark.launch.containers.images import (
    ImagePlan,
    Stack,
    in_the_users_environment,
    plan_image,
    stack_of,
)
from trainmark.launch.slurm.request import Request, request_for
from trainmark.launch.ticket import Ticket
from trainmark.machine import slurm
from trainmark.machine.software import commit
from trainmark.plan.planner import PendingRun
from trainmark.spec.errors import UserError
from trainmark.spec.job import Job
from trainmark.spec.run import NO_DATA, RunSpec
from trainmark.spec.secrets import aliases_in
from trainmark.study.config import Config, Dataset, Device, Network
from trainmark.study.study import Study


@dataclass
class Queue:
    folder: Path  # its name is the token
    config: Config
    runtime: str
    site: Request | None  # the default resources on a cluster; None if runs are not submitted
    commit: str | None = field(default_factory=commit)
    tickets: dict[str, Ticket] = field(default_factory=dict)
    datasets: dict[str, tuple[str, Dataset | None]] = field(default_factory=dict)  # by digest
    images: dict[tuple[str, str | None, str], ImagePlan] = field(default_factory=dict)
    gres: bool = True  # whether the cluster hands GPUs out
    leaders: dict[str, str] = field(default_factory=dict)  # by what the runs of a company share

    @property
    def cache(self) -> Path:
        return Path(self.config.cache).expanduser().absolute()

    def add_image(self, device: Device, framework: Stack) -> ImagePlan | None:
        if self.runtime == "host" or device.python:
            return None
        key = (device.kind, device.image, framework)
        if key not in self.images:
            self.images[key] = plan_image(self.runtime, device, framework, self.config)
        return self.images[key]

    def image_receipts(self, image: ImagePlan | None) -> list[str]:
        return [f"{self.folder}/images/{image.name}.ready"] if image else []

    def add_run(self, study: Study, run: PendingRun) -> None:
        spec, device, settings = run.cell.spec, run.cell.device, study.settings
        cell = spec.cell
        aliases = aliases_in((cell, spec.network))
        if lacking := [alias for alias in aliases if alias not in os.environ]:
            raise UserError(
                f"study '{study.name}', network '{cell.network}': {lacking[0]} stands for a "
                "secret. Set an environment variable of that name to its value."
            )
        root, source = study.folder.root.absolute(), study.sources.get(spec.cell.network)
        is_own = in_the_users_environment(spec, device, self.config)
        image = None if is_own else self.add_image(device, stack_of(spec))
        network = self.config.networks.get(cell.network) or Network(source=cell.network)
        inputs = self.image_receipts(image)
        if spec.data != NO_DATA:
            self.datasets[spec.data.digest] = (spec.data.name, study.datasets[spec.data.name])
            inputs.insert(0, f"{self.folder}/data/{spec.data.digest}.ready")
        submitted = self.site is not None
        job = Job(
            replace(spec, repeat=run.repeat),
            data_dir=str(data_folder(self.cache, spec.data.digest)),
            run_dir=str(study.folder.work.absolute() / run.name),
            source=str(source.absolute()) if source else None,
            trace=run.repeat == 0 and (settings.trace or self.config.trace),
            measure_ceiling=run.measure_ceiling,
            checkpoint_s=settings.checkpoint_seconds,
            tpu_address=device.address,
            files=[str(file) for file in study.files.get(spec.cell.network, [])],
            workdir=str(Path.cwd()) if source or spec.network.command else None,
            interleaved=settings.interleave,
            least_timed_s=settings.timed_seconds if spec.may_work_overtime else None,
        )
        variant = spec.key.removeprefix(f"{cell.network}-{cell.device}-b{cell.batch}-")
        name = f"{study.name}/{cell.network}/{cell.device}/{cell.batch}/{variant}/{run.repeat}"
        self.tickets[name] = Ticket(
            job=job,
            study_dir=str(root),
            invocation=self.folder.name,
            supersedes=run.supersedes,
            image_receipt=str(image.receipt) if image else None,
            network_source=network.source if source else None,
            network_files=network.files,
            wait_s=60 * device.slurm.wait_minutes,
            network_command=network.command,
            python=device.python and str(Path(device.python).expanduser().absolute()),
            stall_s=settings.stall_seconds,
            commit=self.commit,
            memory_request_mb=slurm.memory_request_mb(device.slurm.mem_mb, submitted=submitted),
            cpus=max((submitted and device.slurm.cpus) or 0, device.threads or 0) or None,
            inputs=inputs,
            slurm=None
            if self.site is None
            else request_for(device, self.site, gres=self.gres, unit=spec.shape.unit),
            takes_every_gpu=device.kind == "gpu" and not self.gres,
        )
        if settings.interleave and _may_take_turns(spec):
            self._join_company(name, study.name)

    def _join_company(self, name: str, study: str) -> None:
        """The first run of a round on this hardware leads the others."""
        ticket, spec = self.tickets[name], self.tickets[name].job.spec
        shared = repr((study, spec.repeat, spec.shape.kind, spec.shape.gpu_model, ticket.slurm))
        if (first := self.leaders.setdefault(shared, name)) != name:
            leader, file = self.tickets[first], self._ticket_file(name).absolute()
            inputs = list(dict.fromkeys([*leader.inputs, *ticket.inputs]))
            self.tickets[first] = replace(
                leader, inputs=inputs, company=[*leader.company, str(file)]
            )
            self.tickets[name] = replace(ticket, led_by=first)

    def _ticket_file(self, name: str) -> Path:
        return self.folder / "runs" / f"{name}.json"

    @staticmethod
    def run_name(ticket_name: str) -> str:
        """A ticket is named by the wildcards of `train`, and its run by its key and repeat."""
        _, network, device, batch, variant, repeat = ticket_name.split("/")
        return f"{network}-{device}-b{batch}-{variant}-{repeat}"

    def receipt(self, name: str) -> str:
        """Its ending chooses the rule."""
        ticket = self.tickets[name]
        leader = self.tickets.get(ticket.led_by or "")
        if leader and ticket.slurm and not (ticket.earlier_job or leader.earlier_job):
            return self.receipt(str(ticket.led_by))  # one SLURM job measures them all
        ending = "awaited" if ticket.earlier_job else "submitted" if ticket.slurm else "trained"
        return f"{self.folder}/runs/{name}.{ending}"

    def write(self) -> None:
        for kind in ("data", "images"):
            (self.folder / kind).mkdir(parents=True, exist_ok=True)
        for name, ticket in self.tickets.items():
            ticket.write(self._ticket_file(name))
        for digest, (name, entry) in self.datasets.items():
            order = [name, entry and entry.model_dump(mode="json"), str(self.cache)]
            (self.folder / "data" / f"{digest}.json").write_bytes(msgspec.json.encode(order))
        for image in self.images.values():
            forget_if_gone(image)
            text = msgspec.json.encode(image, enc_hook=str)
            (self.folder / "images" / f"{image.name}.json").write_bytes(text)


def _may_take_turns(spec: RunSpec) -> bool:
    """A TPU takes one process at a time, and turns are handed out within one host."""
    shape = spec.shape
    is_here = shape.nodes == 1 and not slurm.outside_allocation()
    return is_here and shape.kind != "tpu" and not (spec.probe or shape.unit)


def read_data_order(path: Path) -> tuple[str, Dataset | None, Path]:
    name, entry, cache = msgspec.json.decode(path.read_bytes())
    return name, entry and Dataset.model_validate(entry), Path(cache)


def read_image_order(path: Path) -> ImagePlan:
    return msgspec.json.decode(path.read_bytes(), type=ImagePlan, dec_hook=lambda _, p: Path(p))
