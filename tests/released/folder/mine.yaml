run: [finished, paused]
runtime: host
devices:
  cpu: {price_per_hour: 0.5}
datasets:
  points: {path: points.npz, classes: 0}
networks:
  own: {source: model.py:build, args: {width: 8}, loss: squared_error, metric: near}
studies:
  finished:
    dataset: {mlp: fashion-mnist-sample, own: points}
    grid: {network: [mlp, own], device: [cpu, tpu], batch: [16, 64]}
    exclude: {network: mlp, batch: 16}
    baseline: {batch: 64}
    optimizer: {name: adam, learning_rate: 0.005}
    epochs: 2
    target_accuracy: 0.3
    repeats: 3
  paused:
    dataset: points
    grid: {network: own, device: cpu, batch: 1}
    optimizer: {name: sgd, learning_rate: 0.001, momentum: 0.5}
    steps: 4000
    repeats: 2
    checkpoint_seconds: 0.01
