defaults:
  - _self_
  - optional /size@_here_: ${size}/bspline

name: bspline
checkpointing: false
