run:
- turns
runtime: host
devices:
  cpu:
    kind: cpu
    threads: 1
studies:
  turns:
    dataset: fashion-mnist-sample
    grid:
      network:
      - mlp
      device:
      - cpu
      batch:
      - 100
      - 500
    epochs: 2
    repeats: 1
    interleave: true
