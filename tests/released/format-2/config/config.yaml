run: [alone, turns, paused]
runtime: host
devices:
  cpu: {kind: cpu, threads: 1}
networks:
  script: {command: "python train.py {pause}"}
studies:
  alone:
    dataset: fashion-mnist-sample
    grid: {network: mlp, device: cpu, batch: 100, optimizer.learning_rate: [0.001, 0.01]}
    baseline: {optimizer.learning_rate: 0.001}
    optimizer: {name: adamw}
    epochs: 2
    repeats: 2
  turns:
    dataset: fashion-mnist-sample
    grid: {network: mlp, device: cpu, batch: [100, 500]}
    interleave: true
    epochs: 2
    repeats: 1
  paused:
    grid: {network: script, device: cpu, batch: 8, args.pause: [0.005, 0.01]}
    baseline: {args.pause: 0.01}
    interleave: true
    steps: 200
    checkpoint_seconds: 0.2
    repeats: 2
