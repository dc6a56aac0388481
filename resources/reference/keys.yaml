# What each key of the config means, by the name of its part in the schema. A pair holds the default
# in words, where the schema's own value would not tell it, and then the meaning.
# `make format` writes config/README.md from the schema.

Config:
  run: The study or studies to run.
  results: Holds a folder for each study.
  cache: Holds prepared data and images. On a cluster, compute nodes must see it.
  runtime: Where the runs take place. `auto` takes the first container engine that works, or else the host.
  rehearse: Shrinks the study to a CPU run of minutes, which is stored as `<study>-rehearsal`.
  remeasure: Measures finished runs again. The earlier records stay, out of the tables.
  trace: Sets `trace` for every study.
  only_nodes: ["all", "The nodes that profiles with `each` stand for: a list, or SLURM's form, such as `gpu[01-08,12],big1`."]
  images: What goes into the [container images](#images).
  devices: The [hardware profiles](#devices), by name.
  datasets: Your [datasets](#datasets), by name.
  networks: Your [networks](#networks), by name.
  studies: The [studies](#studies), by name.

Images:
  base: Another base image.
  requirements: A pip requirements file to add to each image, and to each environment that trainmark builds.
  locks: A folder of locks to use in place of the shipped ones, such as a study's `recipe/locks`.

Device:
  kind: [required, The kind of hardware.]
  replicas: ["1; on a TPU, every core", The devices on each node. On a CPU they are logical.]
  nodes: The nodes in one training, under SLURM.
  threads: [every core given, The CPU threads of the run.]
  onednn:
    - TensorFlow's choice
    - Whether TensorFlow uses its oneDNN CPU kernels. They are often faster, but can be ten times as
      slow on feature maps smaller than the convolution. Two profiles compare them.
  image: [built on first need, A ready `.sif` file or registry reference.]
  address: [a local TPU, "`HOST:PORT` of a remote TPU, under TensorFlow."]
  price_per_hour: Adds the cost in money to the tables.
  slurm: What its jobs [ask SLURM for](#slurm-requests).
  python: An interpreter of your own, in which the runs take place on the host. It needs Python 3.11,
    NumPy and the framework, but not trainmark.
  memory_mb: Runs as if each replica had only this much memory. On a CPU it limits host memory.
  each: The profile stands for [every one](../docs/check-a-cluster.md) of this host or its partition.
    A node or a pair uses all its GPUs unless `replicas` is set.
  peak_tflops:
    - the card's
    - "One device's dense peak for each precision, such as `{mixed_bfloat16: 989}`. The column `mfu`
      needs it. On a CPU it is the peak of a node."
  card:
    - the one that it ran on, or this host's
    - The GPU that a [forecast](../docs/forecast.md) is for. Give enough of the driver's name to tell,
      such as `A100-SXM4-80GB`, or [describe one](#cards).
  network_gbit_per_s: [200 for each card, "For a forecast over several nodes, the rate of all a node's adapters."]

OwnCard:
  name: [required, "Its name, or a part of the one that its driver gives."]
  memory_gb: [required, Its memory.]
  memory_gb_per_s: [required, The bandwidth of its memory.]
  link_gb_per_s: The bandwidth to the other cards of its node, in one direction.
  tflops: [required, "Its dense peak for each precision, such as `{float32: 50, bfloat16: 400}`."]

SlurmRequest:
  partition: [the cluster's, The partition of each job.]
  account: [the cluster's, The account that is charged.]
  qos: [the cluster's, The quality of service.]
  constraint: The features that a node must have.
  gpu_model: [any, The model of GPU as the site names it.]
  cpus: ["`threads`, or at least 4", The cores on each node.]
  mem_mb: [the cluster's, The memory on each node.]
  minutes: ["240", The time limit of one attempt.]
  exclusive: Asks for whole nodes.
  wait_minutes: With `each`, a node that stays busy for this long is not measured.

Dataset:
  path: A folder of images by class, `.npz` or `.npy` files, IDX files, a CIFAR-10 archive, or a
    text, CSV, JSON Lines or Parquet file.
  synthetic: "[Random data](#synthetic-data), which is good for timing alone."
  test_fraction: The share that is held out, where the files have no test set.
  split_seed: The seed of that split.
  image_size: [as found, "One side, or height and width, to which images are resized."]
  classes: [from the labels, The number of classes. Give 0 if the targets are not class labels.]
  inputs: The columns or arrays that the network gets.
  target: The column or array that it predicts.
  text: The column of a table that holds text.
  tokenizer: [a `transformers` network's own, "A hub name, a folder, or `bytes`."]
  sequence_length: ["128", The most tokens in a sample of text.]
  target_length: ["`sequence_length`", "The most tokens in a completion, under `task: seq2seq`."]
  loss_on: The tokens of [chat data](../docs/fine-tuning.md#chat-data) that a `causal-lm` learns.
  packing: Fills each row with several whole samples, which [do not see one another](../docs/fine-tuning.md#packing).
  encoding: [UTF-8, "The encoding of a text file that has no byte-order mark, such as `cp1252`."]
  decimal: [from its other numbers, "A table's decimal mark, if a value such as 1.688 has two readings."]

Synthetic:
  shape: [required, The shape of one sample.]
  dtype: "`uint8` stands for pixels, and `int32` for tokens."
  classes: The number of classes.
  train_samples: The size of the training set.
  test_samples: The size of the test set.
  vocabulary: The number of different tokens, for `int32`.
  seed: The seed of the data.

Network:
  source: "`FILE.py:FUNCTION`, `MODULE:FUNCTION`, `FILE.keras`, `keras.applications.NAME` or a
    built-in network."
  args: Keyword arguments for the function or the library, or values for a command's placeholders.
  loss: [the model's own or else cross-entropy, "A function in the same file, or a Keras function's name."]
  metric: [accuracy or else a compiled metric, "A function in the same file, or a Keras function's name."]
  files: More files, folders or patterns that the network depends on. An edit to one makes new runs,
    and containers can read them.
  pixels:
    - scaled, unless the model [rescales them](../docs/own-model.md#inputs-and-outputs)
    - "`raw` gives it pixels from 0 to 255, and `scaled` from 0 to 1."
  transformers: A [model of transformers](../docs/pytorch.md#a-model-by-name), as a hub name, a folder
    or an architecture.
  timm: The name of a model of timm.
  torchvision: The name of one of torchvision's classifiers.
  command: "[Your own training script](../docs/scripts.md), with placeholders."
  task: What the network learns.
  pretrained: Starts a library's model from its published weights, and not from random ones.
  lora: "Trains [LoRA adapters](../docs/fine-tuning.md#lora) on a `transformers` network. It takes the
    arguments of peft's `LoraConfig`, such as `{r: 16, target_modules: [q_proj, v_proj]}`."
  directory: [the working folder, The folder in which a command starts.]
  environment: With `caller`, a command has the `python`, threads and GPUs of your shell, and is not
    checked against its profile.
  commit: [the working tree, "The git commit at which a command runs, unless an axis says."]
  python: [trainmark's own, "The interpreter that a command's `python` stands for, unless an axis says."]
  fixes: Changes that are made to a command as it runs, such as `[workers=4, compile]`.
    `trainmark why` chooses them itself.
  split: Whether a command takes further steps after the timed ones, to show where their time goes.

StudyConfig:
  description: A sentence for the report.
  dataset:
    - required, except for commands
    - "A name, or one for each network: `{lstm-small: a, lstm-large: b}`."
  grid: [required, "The values of each [axis](#axes)."]
  exclude: "Cells to leave out, such as `{network: wrn-28-10, batch: [1024, 2048]}`."
  baseline: One value for some axes. A cell's speed-up is over the cell that has these values and is
    otherwise the same.
  optimizer: [plain SGD, "The [optimizer](#optimizer), or just its name."]
  epochs: The length of a run, in passes over the data.
  steps: The length of a run, in steps.
  seconds: The length of a run, in seconds of training alone. It ends with a window.
  warmup_steps: ["at least 2, and about 0.1 s", Steps that are taken after compiling and then undone.]
  target_accuracy: A fraction, which is the same as a `target` that is `above`. For a metric that is
    named as an error, it is `below`, with a warning.
  target: Adds the time until the test metric reaches [a target](#target).
  repeats: The number of processes for each cell. One gives no interval. `auto`
    [adds rounds](../docs/best-setting.md) until each comparison is settled.
  seed: Repeat r uses `seed + r`.
  trace: Writes a Chrome trace of three steps of each cell's first repeat, as it is measured.
  timed_seconds: >-
    If a run's training takes less than this, [further steps](../docs/method.md#short-runs) follow,
    which count only towards its step time. It does not apply to a `command` or to `all-reduce`.
  checkpoint_seconds: The time between checkpoints.
  stall_seconds: A run that makes no progress for this long is a `timeout`.
  device_data_mb:
    - a quarter of the device's memory
    - Data up to this size is held on the device, and more is streamed. Setting it makes new runs,
      since it changes what is measured.
  labels: "Text for an axis, a value or the metric in figures and tables: `{gpu: RTX 2080 Ti}`."
  figures: [from the grid, "Which axis goes where in the [figures](#figures)."]
  interleave: The runs of a round [take turns](../docs/method.md#taking-turns), which cancels most of
    the machine's drift.
  resolution: The smallest relative difference that matters. Settings tie only if they are shown to
    be within it.
  budget_minutes: The time that the study's runs may take in all.
  search: "[Finds the best cell](../docs/best-setting.md) by this measure."
  threshold: A slowdown, such as 0.05. Automatic repeats go on until each cell is shown to be
    beyond it or within it.
  keep_going: A cell whose run fails is left out of the later rounds, and the workflow does not fail.
  audit: Starts each command twice more, to [compare its first steps](../docs/scripts.md#the-audit).
  patience_seconds:
    - "`stall_seconds`"
    - A command is stopped if it is idle for this long, or trains for this long with no update.

Selector:
  network: [required, The name of a network of yours or a built-in one.]
  device: [required, The name of a profile. `all` stands for every profile that has no `each`.]
  batch: ["required, except for commands", "The global batch, which the replicas share. `max` finds the largest that trains."]
  replica_batch: "The samples on each replica, in place of `batch`, which is then this times the replicas."
  framework: ["`tensorflow`", A network that only PyTorch can train has `torch` by default.]
  precision: ["`float32`", "The type of the arithmetic. With `bfloat16`, a PyTorch module's weights have it too."]
  jit: ["`false`", "Compiles the step with XLA or `torch.compile`. It is always true under JAX and on TPUs."]
  strategy:
    - "`auto`"
    - "`auto` uses a strategy only with several replicas. `mirrored` is TensorFlow's or DDP, even on
      one. `fsdp` is PyTorch's FSDP2."
  rnn_kernel: ["`auto`", The kernel of the recurrent layers.]
  loop: ["`tuned`", "`tuned` is trainmark's own loop, and `fit` is plain `keras.Model.fit`."]
  accumulate: ["1", The number of micro-batches in a step.]
  checkpointing: ["`false`", Recomputes each block in the backward pass.]
  compile_mode: ["`default`", The mode of `torch.compile`.]

OptimizerConfig:
  name: "`none` computes gradients and makes no update. `model` is the optimizer that the model was
    compiled with, and takes none of the other keys."
  learning_rate: [0.01; 0.001 for Adam and AdamW, The rate before any schedule.]
  momentum: Only SGD uses it.
  reference_batch: Multiplies the rate by `batch / reference_batch`.
  drop_after: After each of these epochs, the rate is multiplied by `drop_factor`.
  drop_factor: The factor for `drop_after`.
  weight_decay:
    - 0; 0.01 for AdamW
    - With SGD and Adam it is added to the gradient, which only a PyTorch module supports.
  clip_norm: The largest norm of all gradients together. Under TensorFlow it needs one replica.
  warmup_steps: The rate rises evenly over so many steps.
  schedule: "`cosine` and `linear` then lower the rate to 0 by the last step. They need `steps` or
    `epochs`."
  implementation: [fused where that works, "Which of PyTorch's implementations makes the update."]

TargetConfig:
  metric: [required, The value that the test metric must reach.]
  direction: [from the metric's name, The side of that value on which the target is reached.]

FigureConfig:
  x: The axis along the bottom.
  colour: The axis that the colours show.
  panel: The axis that gets a panel for each value.
