defaults:
  - _self_
  - optional /size@_here_: ${size}/bayes

name: bayes
checkpointing: false
