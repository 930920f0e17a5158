defaults:
  - _self_
  - optional /size@_here_: ${size}/half

name: half
checkpointing: false
