defaults:
  - /size/small/swin@_here_
  - _self_

passes: [2, 1]
time_steps: 2
