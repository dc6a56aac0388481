"""`trainmark run`: the workflow, with its progress shown in place of Snakemake's output."""
