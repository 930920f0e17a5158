defaults:
  - _self_
  - optional /size@_here_: ${size}/tvf

name: tvf
checkpointing: false
