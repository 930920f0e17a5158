# @package _global_
# The authors' recipe for their affine network: MSE under random affine transforms; AdamW, constant learning rate.
defaults:
  - override /network: affine
  - override /similarity: paper-mse
  - override /optimizer: adamw

augment:
  flip: 0.0
  degrees: 10.0
  translation: 10.0  # The authors use a tenth of half the edge length, which is 8 to 11 voxels in their images.
  scale: 0.1
loss:
  diffusion: 0.0
optimizer:
  amsgrad: false
scheduler:
  power: 0.0
validation:
  times: 1       # The validation pairs are already aligned, so they cannot select the best weights.
