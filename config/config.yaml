# Every key is explained in README.md beside this file.
# `trainmark plan` checks this file and shows what would run.

run: [quick] # one or more of the studies below; or `--config run=NAME`
results: results
runtime: auto # auto | apptainer | podman | docker | host
rehearse: false # true: shrink the study to minutes on a CPU, to try it before spending GPU hours
remeasure: false # true: measure finished runs again; the earlier records stay, out of the tables

# Hardware profiles. One whose hardware is absent is skipped, never run on something else.
# On a cluster add, for example: slurm: {partition: gpu, gpu_model: a100, mem_mb: 32000}
devices:
  # oneDNN's kernels are faster on most networks, but very slow on tiny feature maps.
  cpu: {kind: cpu, onednn: true}
  cpu-x2: {kind: cpu, onednn: true, replicas: 2} # logical devices: the multi-GPU code path on any machine
  gpu: {kind: gpu}
  multigpu: {kind: gpu, replicas: 2}
  tpu: {kind: tpu} # every core that it finds
  # For the fleet study. Each stands for every GPU, node or pair of nodes of the host or partition.
  each-gpu: {kind: gpu, each: gpu, slurm: {minutes: 10}}
  gpu-nodes: {kind: gpu, each: node, slurm: {minutes: 10}}
  gpu-pairs: {kind: gpu, each: pair, slurm: {minutes: 10}}
  cpu-nodes: {kind: cpu, each: node, slurm: {minutes: 10, exclusive: true}}
  cpu-pairs: {kind: cpu, each: pair, slurm: {minutes: 10, exclusive: true}}

# Built in: fashion-mnist-sample (embedded), fashion-mnist, mnist and cifar-10 (downloaded).
datasets:
  # mine: {path: data/photos} # a folder of images by class, or .npz or .npy files
  long-sequences: # 3 GB
    synthetic: {shape: [200, 750], classes: 2, train_samples: 5000}
  sequences-128:
    synthetic: {shape: [50, 128], train_samples: 1280}
  sequences-512:
    synthetic: {shape: [50, 512], train_samples: 1280}
  sequences-1024:
    synthetic: {shape: [50, 1024], train_samples: 1280}
  random-tokens: # random, so good for timing alone; for text, {path: corpus.txt, sequence_length: 128}
    synthetic: {shape: [128], dtype: int32, vocabulary: 4096, train_samples: 4096}
  fleet-vectors:
    synthetic: {shape: [1024], train_samples: 16384}
  fleet-points:
    synthetic: {shape: [4], classes: 2, train_samples: 262144}

# Built in: mlp, mnist-cnn, cnn10, wrn-28-10, gru, lstm-small, lstm-medium, lstm-large, transformer.
networks:
  # mine: {source: models/mine.py:build, args: {width: 2}}
  # script: {command: "python train.py --batch {batch}"}
  gpt2-4-layers:
    transformers: gpt2 # the architecture, with random weights; or a hub's name, or a folder
    task: causal-lm
    args: {n_layer: 4, n_embd: 256, n_head: 4, n_positions: 128, vocab_size: 4096, attn_pdrop: 0.0}
  smollm2:
    transformers: HuggingFaceTB/SmolLM2-135M-Instruct # 270 MB, fetched when the study is planned
    task: causal-lm
    pretrained: true
    lora: {lora_alpha: 16, target_modules: [q_proj, v_proj]}
  timm-resnet18: {timm: resnet18}
  timm-vit-tiny: {timm: vit_tiny_patch16_224, args: {patch_size: 4}}
  compute-bound: {source: mlp, args: {units: 4096}} # at a large batch, its products take the time
  memory-bound: {source: mlp, args: {units: 32768}} # with few inputs, moving its activations does

studies:
  quick:
    description: Which device and batch size train a small CNN on Fashion-MNIST fastest?
    dataset: fashion-mnist-sample
    # Few cells and many rounds, since each run's start-up takes as long as its steps.
    grid: {network: mnist-cnn, device: [cpu, cpu-x2, gpu], batch: [64, 256]}
    baseline: {device: cpu}
    optimizer: {name: adam, learning_rate: 0.001}
    epochs: 2
    timed_seconds: 2 # two epochs on a GPU are too short to time, so it then takes further steps
    target_accuracy: 0.7
    interleave: true # the runs of a round take turns, so that the machine's drift falls on all alike
    repeats: 5 # one run gives no interval; the answer says how many would settle what is open
    seed: 0

  check:
    description: A few steps on every profile, to prove image, driver, cuDNN, all-reduce and mounts.
    dataset: fashion-mnist-sample
    # Not gru: it masks the images' black rows, which cuDNN refuses. Most replica counts divide 192.
    grid: {network: [mnist-cnn, lstm-small], device: all, batch: 192}
    steps: 6
    repeats: 1

  gpu-vs-tpu:
    description: One GPU, two GPUs and a TPU on CIFAR-10, after koshian2's comparison of 2019.
    dataset: cifar-10
    grid:
      network: [cnn10, wrn-28-10]
      device: [gpu, multigpu, tpu]
      batch: [128, 256, 512, 1024, 2048]
    exclude:
      - {network: wrn-28-10, device: [gpu, multigpu], batch: [1024, 2048]}
    baseline: {device: gpu}
    # The original meant these drops but never made them; `drop_after: []` gives what it ran.
    optimizer:
      {name: sgd, learning_rate: 0.1, momentum: 0.9, reference_batch: 128, drop_after: [50, 80]}
    epochs: 100
    repeats: 1

  gru-strategy:
    description: Does entering MirroredStrategy on one device lose the cuDNN kernel?
    dataset: long-sequences
    grid:
      network: gru
      device: [gpu, cpu]
      batch: 32
      strategy: [auto, mirrored]
      rnn_kernel: [auto, generic]
      loop: [fit, tuned]
    baseline: {strategy: auto}
    optimizer: {name: adam, learning_rate: 0.001}
    epochs: 1
    repeats: 3

  lstm-kernels:
    description: Forward pass and gradients of four stacked LSTM layers, by kernel.
    dataset: {lstm-small: sequences-128, lstm-medium: sequences-512, lstm-large: sequences-1024}
    grid:
      network: [lstm-small, lstm-medium, lstm-large]
      device: [gpu, cpu]
      batch: 64
      rnn_kernel: [cudnn, generic, block]
    baseline: {rnn_kernel: generic}
    optimizer: {name: none}
    warmup_steps: 10
    steps: 20
    repeats: 3

  xla-scaling:
    description: XLA and a second replica on MNIST, after joeyearsley's mnist-xla.
    dataset: mnist
    grid: {network: mnist-cnn, device: [gpu, multigpu, cpu, cpu-x2], batch: 512, jit: [false, true]}
    baseline: {jit: false}
    optimizer: {name: sgd, learning_rate: 0.1}
    steps: 1000
    trace: true
    repeats: 3

  frameworks:
    description: The same networks, weights and samples under TensorFlow, JAX and PyTorch.
    dataset: fashion-mnist-sample
    grid:
      network: [mlp, mnist-cnn, transformer]
      device: [gpu, cpu]
      batch: 128
      framework: [tensorflow, jax, torch]
    baseline: {framework: tensorflow}
    optimizer: {name: adam, learning_rate: 0.001}
    epochs: 3
    target_accuracy: 0.7
    repeats: 3

  language-model:
    description: A GPT-style language model by precision, compilation and strategy, in PyTorch.
    dataset: random-tokens
    grid:
      network: gpt2-4-layers
      device: [gpu, multigpu, cpu, cpu-x2]
      batch: 16
      precision: [float32, mixed_bfloat16]
      jit: [false, true]
      strategy: [auto, fsdp]
    exclude:
      - {device: [gpu, cpu], strategy: fsdp}
      - {device: cpu-x2, jit: true}
    baseline: {precision: float32, jit: false, strategy: auto}
    optimizer: {name: adamw, weight_decay: 0.1, clip_norm: 1.0, warmup_steps: 5, schedule: cosine}
    steps: 30
    interleave: true
    repeats: 3

  fine-tuning:
    description: LoRA against full fine-tuning of SmolLM2-135M, with bfloat16 and checkpointing.
    dataset: random-tokens # or your own: {path: chat.jsonl} under `datasets`
    grid:
      network: smollm2
      device: [gpu, cpu]
      batch: 8
      lora.r: [0, 16] # 0 is full fine-tuning
      precision: [float32, bfloat16]
      checkpointing: [false, true]
    exclude:
      - {precision: float32, checkpointing: true}
      - {device: cpu, precision: bfloat16} # most CPUs only emulate it
    baseline: {lora.r: 0, precision: float32, checkpointing: false}
    optimizer: {name: adamw, learning_rate: 0.0001, clip_norm: 1.0}
    steps: 20
    repeats: 3

  resnet-vs-vit:
    description: ResNet-18 against a vision transformer, both from timm, on CIFAR-10.
    dataset: cifar-10
    grid: {network: [timm-resnet18, timm-vit-tiny], device: [gpu, multigpu, cpu], batch: 128}
    baseline: {network: timm-resnet18}
    optimizer: {name: adamw, weight_decay: 0.05, warmup_steps: 10, schedule: cosine}
    steps: 100
    interleave: true
    repeats: 3

  fleet:
    description: Every GPU, node and link. Afterwards, `trainmark fleet results/fleet` names the slow.
    dataset: {compute-bound: fleet-vectors, memory-bound: fleet-points}
    grid:
      network: [compute-bound, memory-bound, all-reduce]
      device: [each-gpu, gpu-nodes, gpu-pairs, cpu-nodes, cpu-pairs]
      batch: [8, 512, 2048, 16384]
      framework: torch
    exclude:
      - {network: [compute-bound, memory-bound], device: [gpu-nodes, gpu-pairs, cpu-pairs]}
      - {network: all-reduce, device: [each-gpu, cpu-nodes]}
      - {network: all-reduce, batch: [512, 2048, 16384]}
      - {network: compute-bound, batch: [8, 2048]}
      - {network: memory-bound, batch: [8, 512]}
      - {device: each-gpu, batch: [512, 2048]}
      - {device: cpu-nodes, batch: 16384}
    optimizer: {name: adam, learning_rate: 0.0001}
    seconds: 2
    repeats: 2 # and more for the units that look slow
