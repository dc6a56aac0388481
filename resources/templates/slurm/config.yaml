# yaml-language-server: $schema=schema.json
# README.md beside this file explains every key. `trainmark plan` checks this file.
#
# On a login node: trainmark run --profile profiles/slurm
# Each run is then one job. Without --profile, the same study runs on this machine.
# This folder must be on a file system that the compute nodes can see.

run: [mine]

# Each device says what its jobs ask SLURM for. If your site needs an account or a partition, add
# it here, as in `slurm: {account: my-project, partition: gpu}`, or in profiles/slurm/config.yaml.
devices:
  cpu: {kind: cpu, slurm: {cpus: 1, mem_mb: 2000, minutes: 15}}
  gpu: {kind: gpu, slurm: {cpus: 4, mem_mb: 16000, minutes: 15}}
  two-gpus: {kind: gpu, replicas: 2, slurm: {cpus: 8, mem_mb: 32000, minutes: 15}}
  two-nodes: {kind: gpu, nodes: 2, slurm: {cpus: 4, mem_mb: 16000, minutes: 15}}

studies:
  mine:
    description: Which of the cluster's devices trains a small network fastest?
    dataset: fashion-mnist-sample
    # Every cluster has CPUs. Add the others that yours has: [cpu, gpu, two-gpus, two-nodes]
    grid: {network: mlp, device: [cpu], batch: [32, 256]}
    baseline: {device: cpu, batch: 32}
    optimizer: {name: adam}
    epochs: 3
    timed_seconds: 2 # a run that is shorter takes further steps, or its time would be mostly noise
    repeats: 3
