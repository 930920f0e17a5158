defaults:
  - /size/small/transmorph@_here_
  - _self_

integration_steps: 5
