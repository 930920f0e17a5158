# @package _global_
# The paper's 2-D recipe for photographs: SSIM and diffusion, in both directions.
defaults:
  - override /similarity: paper-ssim

epochs: 400
data:
  align: false
  batch_size: 32
  both_directions: true
augment:
  flip: 0.0
