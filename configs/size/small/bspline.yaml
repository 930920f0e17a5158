defaults:
  - /size/small/swin@_here_
  - _self_

control_channels: [16]
integration_steps: 4
