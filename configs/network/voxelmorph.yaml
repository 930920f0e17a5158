defaults:
  - _self_
  - optional /size@_here_: ${size}/voxelmorph

name: voxelmorph
checkpointing: false
