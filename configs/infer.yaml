# The options of `transmorph register`; docs/tutorials/register.md explains them.
defaults:
  - quiet
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    header: |
      Run a trained network: model=FILE fixed=IMAGE moving=IMAGE out=DIR, or pairs=CASES.csv for a list.
      `transmorph register --help` explains each option, and `transmorph register --list` their choices.

model: null      # a model file, a training run's directory, or brain; required unless stages or preset is set
out: ???
fixed: null
moving: null     # or a cohort: a glob pattern, or [a.nii,b.nii]
pairs: null      # CASES.csv, instead of fixed and moving

stages: null     # names, as in rigid,bspline, or a list of names and of objects by `_target_`
refine: false
preset: null
quality: default
smoothness: 1.0
metric: null
subject: auto    # same or different, if known
optimizer: null
density: null
samples: null
restrict: null

fixed_mask: null # a file, or auto to segment the foreground
moving_mask: null
fixed_exclude: null
moving_exclude: null
initial: null
fixed_series: null
moving_series: null
fixed_labels: null
moving_labels: null
fixed_points: null
moving_points: null

outputs: []
uncertainty: false
strict: false
overwrite: false
device: auto
threads: null
model_memory: null  # memory limit in GB; above it, the network runs on tiles

# For a cohort; see docs/tutorials/cohorts.md.
workers: null
cluster: null    # slurm or local
sbatch: null     # as in '{partition:gpu,mem:16G}'
