defaults:
  - _self_
  - optional /size@_here_: ${size}/affine

name: affine
checkpointing: false
