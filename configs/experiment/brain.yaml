# @package _global_
# The bundled brain model. Labels supervise the training, and provide the regions of the simulated skull stripping and
# of the synthetic contrasts.
defaults:
  - override /network: pyramid

steps: 6100
network:
  passes: [4, 4, 4, 4, 2, 2, 2, 2, 2, 1, 1]
  residual_layers: 1
  gated: true
  multimodal: true
  conditioned: true
data:
  patch: [48]
augment:
  flip: 0.0
  degrees: 3.0
  translation: 1.5
  scale: 0.03
  deform: 1.0
  self_pair: 0.08
  strip: 0.4
  synthetic: 0.5
  contrast: 0.05
  gamma: 0.3
  bias: 0.25
  blur: 0.8
  noise: 0.06
loss:
  diffusion: 0.3
  dice: 4.0
  features: 0.2
optimizer:
  lr: 3.0e-3
  amsgrad: false
scheduler:
  warmup: 0.02
trainer:
  gradient_clip_val: 1.0
validation:
  times: 4
  pairs: 2
