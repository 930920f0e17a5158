defaults:
  - _self_
  - optional /size@_here_: ${size}/diff

name: diff
checkpointing: false
diffusion: ${loss.diffusion}  # The KL divergence is weighted so that its smoothness term has this weight.
