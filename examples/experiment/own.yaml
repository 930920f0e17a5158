# @package _global_
# PYTHONPATH=examples python train.py --config-dir examples experiment=own data.subjects=SUBJECTS.csv out=DIR minutes=5
defaults:
  - override /network: own

loss:
  diffusion: 0.3
  terms:
    huber:
      _target_: own.Huber
      delta: 0.05
      takes: images  # It is called with the fixed image, the warped one and the mask.
      weight: 10.0
optimizer:
  lr: 3.0e-3
