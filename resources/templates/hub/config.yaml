# yaml-language-server: $schema=schema.json
# README.md beside this file explains every key. `trainmark plan` checks this file.
# The first run fetches PyTorch and transformers, unless they are installed.

run: [mine]

# A device that this machine lacks is skipped.
devices:
  cpu: {kind: cpu}
  gpu: {kind: gpu}

datasets:
  corpus: {path: corpus.txt, tokenizer: distilbert/distilgpt2, sequence_length: 16}

networks:
  # These args shrink the model for a first run. Remove them to time it at its real size.
  # Its weights are random unless you add `pretrained: true`.
  gpt:
    transformers: distilbert/distilgpt2
    task: causal-lm
    args: {n_layer: 1, n_embd: 32, n_head: 2}

studies:
  mine:
    description: Which device and batch size train a model from the Hugging Face hub fastest?
    dataset: corpus
    grid: {network: gpt, device: [cpu, gpu], batch: [2, 8]}
    baseline: {device: cpu, batch: 2}
    optimizer: {name: adamw, learning_rate: 0.001}
    steps: 20
    timed_seconds: 2 # a run that is shorter takes further steps, or its time would be mostly noise
    interleave: true # the runs take turns, so that drift of the machine falls on all alike
    repeats: 3
