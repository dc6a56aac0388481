run:
- paused
runtime: host
devices:
  cpu:
    kind: cpu
    threads: 1
networks:
  script:
    command: python train.py {pause}
studies:
  paused:
    grid:
      network:
      - script
      device:
      - cpu
      batch:
      - 8
      args.pause:
      - 0.005
      - 0.01
    baseline:
      args.pause:
      - 0.01
    steps: 200
    repeats: 2
    checkpoint_seconds: 0.2
    interleave: true
