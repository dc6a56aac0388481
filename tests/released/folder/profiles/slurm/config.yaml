# snakemake --profile profiles/slurm
# Each run is one job, whose request comes from its device profile in config/config.yaml.
executor: slurm
jobs: 50                # queued or running at once
cores: 100000           # or requests are capped at the login node's cores
local-cores: 2          # for data, images and figures, on the login node
latency-wait: 60
slurm-requeue: true     # a run resumes from its checkpoint after preemption or a time limit
slurm-init-seconds-before-status-checks: 20
# slurm-status-command: squeue    # on a cluster without accounting

resources:
  slurm: 1              # tells a dry run that it is for a cluster

# For the profiles that do not set their own.
default-resources:
  runtime: 240          # minutes an attempt
  # mem_mb: 16000
  # slurm_account: my-project
  # slurm_partition: gpu
