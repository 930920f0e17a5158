# The small half-resolution TransMorph, regardless of `size`.
defaults:
  - /size/small/swin@_here_

name: half
checkpointing: false
