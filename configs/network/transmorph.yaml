defaults:
  - _self_
  - optional /size@_here_: ${size}/transmorph

name: transmorph
checkpointing: false
