# yaml-language-server: $schema=schema.json
# README.md beside this file explains every key. `trainmark plan` checks this file.
# The first run fetches PyTorch, unless it is installed.

run: [mine]

# A device that this machine lacks is skipped.
devices:
  cpu: {kind: cpu}
  gpu: {kind: gpu} # for `trainmark forecast`, add card: A100-SXM4-80GB and price_per_hour: 2.5

# To train on other data, name it here and in the study's `dataset`:
# datasets:
#   photos: {path: photos, image_size: 32}
#   reviews: {path: reviews.csv, text: review, target: label, sequence_length: 128}
#   like-mine: {synthetic: {shape: [128], dtype: int32, vocabulary: 2000, train_samples: 50000}}

networks:
  mine: {source: model.py:build, args: {width: 16}}

studies:
  mine:
    description: Which device and batch size train my PyTorch module fastest?
    dataset: fashion-mnist-sample
    grid: {network: mine, framework: torch, device: [cpu, gpu], batch: [32, 128]}
    baseline: {device: cpu, batch: 32}
    optimizer: {name: adam}
    epochs: 3
    timed_seconds: 2 # a run that is shorter takes further steps, or its time would be mostly noise
    interleave: true # the runs take turns, so that drift of the machine falls on all alike
    repeats: 3
