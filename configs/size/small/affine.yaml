defaults:
  - /size/small/swin@_here_
  - _self_

patch_size: 2
embed_dim: 16
passes: [16, 8, 8, 4, 4, 2]
