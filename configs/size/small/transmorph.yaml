defaults:
  - /size/small/swin@_here_
  - _self_

half_resolution: false
head_channels: 8
passes: [2, 2, 1]
