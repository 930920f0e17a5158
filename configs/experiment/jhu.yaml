# @package _global_
# The paper's recipe for inter-subject brain MRI: MSE and weak diffusion regularization, with flips, in both directions.
defaults:
  - override /similarity: paper-mse

data:
  both_directions: true
loss:
  diffusion: 0.02
