# Every key of the released config reference, none at its default. Nothing here is trained.
run: [by-epochs, by-steps, by-seconds]
results: elsewhere
cache: scratch
runtime: host
rehearse: false
remeasure: true
trace: true
images: {base: "python:3.12-slim", requirements: requirements.txt}

devices:
  cores: {kind: cpu, replicas: 2, threads: 2, onednn: false, price_per_hour: 0.1}
  cluster:
    kind: gpu
    nodes: 2
    image: ready.sif
    slurm:
      partition: big
      account: lab
      qos: short
      constraint: fast
      gpu_model: a100
      cpus: 8
      mem_mb: 9000
      minutes: 30
      exclusive: true
  pod: {kind: tpu, address: "tpu.invalid:8470"}

datasets:
  points: {path: points.npz, classes: 0}
  photos: {path: photos, image_size: [4, 6], test_fraction: 0.25, split_seed: 7, classes: 3}
  tokens:
    synthetic:
      {shape: [5], dtype: int32, classes: 4, train_samples: 64, test_samples: 8, vocabulary: 50, seed: 2}

networks:
  own: {source: model.py:build, args: {width: 8}, loss: squared_error, metric: near}
  module: {source: model:build, loss: mean_squared_error}
  application: {source: keras.applications.ResNet50}
  saved: {source: saved.keras}
  narrow: {source: transformer, args: {width: 16}}

studies:
  by-epochs:
    description: Each key of a study.
    dataset: {own: points, module: points, application: photos, saved: photos, narrow: tokens}
    grid: {network: [own, module, application, saved, narrow], device: [cores, cluster, pod], batch: 4}
    exclude: [{network: [module, saved, application], device: [cluster, pod]}]
    baseline: {device: cores}
    optimizer:
      {name: sgd, learning_rate: 0.2, momentum: 0.9, reference_batch: 8, drop_after: [1, 2], drop_factor: 0.5}
    epochs: 3
    warmup_steps: 4
    target_accuracy: 0.9
    repeats: 2
    seed: 5
    trace: true
    checkpoint_seconds: 60
    stall_seconds: 90
    labels: {cores: Two cores}
    figures: {x: device, colour: network, panel: batch}
  by-steps:
    dataset: mnist
    grid:
      network: gru
      device: gpu
      batch: 8
      framework: [jax, torch]
      precision: [tf32, mixed_bfloat16, mixed_float16]
      jit: true
    optimizer: {name: adam}
    steps: 10
  by-seconds:
    dataset: cifar-10
    grid:
      {network: lstm-small, device: gpu, batch: 8, strategy: mirrored, rnn_kernel: [cudnn, generic, block], loop: fit}
    optimizer: {name: none}
    seconds: 1.5
  # Its runs' hashes are not pinned: this key changes what is measured, and was left out of them.
  streamed: {dataset: mnist, grid: {network: mlp, device: cpu, batch: 8}, steps: 1, device_data_mb: 0}
