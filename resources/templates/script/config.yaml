# yaml-language-server: $schema=schema.json
# README.md beside this file explains every key. `trainmark plan` checks this file.
# The example script needs PyTorch, which trainmark's `torch` extra installs.

run: [mine]

# A device that this machine lacks is skipped.
devices:
  cpu: {kind: cpu}
  gpu: {kind: gpu}

networks:
  # trainmark fills in each {placeholder} from the grid, and times the script's updates.
  mine:
    command: python train.py --batch {batch} --width {width}
    args: {width: 256}

studies:
  mine:
    description: Which device and batch size make my own training script fastest?
    grid: {network: mine, device: [cpu, gpu], batch: [32, 128]}
    baseline: {device: cpu, batch: 32}
    steps: 200
    timed_seconds: 2 # a run that is shorter takes further steps, or its time would be mostly noise
    interleave: true # the runs take turns, so that drift of the machine falls on all alike
    repeats: 3
