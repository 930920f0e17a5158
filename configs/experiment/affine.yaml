# @package _global_
# Trains the small affine network, on pre-aligned pairs with a random affine perturbation.
defaults:
  - override /size: small
  - override /network: affine

epochs: 50
data:
  batch_size: 2
augment:         # These limits are the network's capture range.
  flip: 0.0
  degrees: 30.0
  translation: 25.0
  scale: 0.15
  gamma: 0.2
loss:
  diffusion: 0.0
optimizer:
  lr: 3.0e-3
  amsgrad: false
scheduler:
  warmup: 0.02
trainer:
  gradient_clip_val: 1.0
validation:
  times: 1       # The validation pairs are already aligned, so they cannot select the best weights.
