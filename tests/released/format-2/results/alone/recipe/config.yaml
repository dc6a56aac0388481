run:
- alone
runtime: host
devices:
  cpu:
    kind: cpu
    threads: 1
studies:
  alone:
    dataset: fashion-mnist-sample
    grid:
      network:
      - mlp
      device:
      - cpu
      batch:
      - 100
      optimizer.learning_rate:
      - 0.001
      - 0.01
    baseline:
      optimizer.learning_rate:
      - 0.001
    optimizer:
      name: adamw
    epochs: 2
    repeats: 2
