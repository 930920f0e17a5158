# @package _global_
# A small network that trains in minutes on a CPU.
defaults:
  - override /size: small
  - override /network: pyramid

epochs: 50
data:
  patch: [64]
augment:
  flip: 0.0
  degrees: 3.0
  translation: 1.5
  scale: 0.03
  gamma: 0.2
optimizer:
  lr: 2.0e-3
  amsgrad: false
scheduler:
  warmup: 0.02
trainer:
  gradient_clip_val: 1.0
validation:
  times: 5
