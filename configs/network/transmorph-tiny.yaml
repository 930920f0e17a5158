name: transmorph-tiny
checkpointing: false
