# @package _global_
# The paper's IXI recipe: NCC and diffusion, with flips.
# Set data.atlas, as in the paper; otherwise subjects are paired at random.
defaults:
  - override /similarity: paper-ncc
