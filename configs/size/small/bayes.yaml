defaults:
  - /size/small/swin@_here_
  - _self_
