# @package _global_
# The paper's OASIS recipe: random pairs in both directions; NCC, Dice and diffusion; no augmentation.
defaults:
  - override /similarity: paper-ncc

data:
  both_directions: true
augment:
  flip: 0.0
loss:
  dice: 1.0
  dice_form: one-hot
