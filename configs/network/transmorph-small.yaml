name: transmorph-small
checkpointing: false
