# @package _global_
# The paper's IXI recipe for its probabilistic network: MSE / 0.01² + KL, with Adamax.
defaults:
  - override /network: diff
  - override /similarity: paper-mse
  - override /optimizer: adamax

loss:
  similarity:
    weight: 1.0e+4
  diffusion: 45.0  # Its weight within the KL divergence in 3-D: the prior precision of 10, times 3² / 2.
