name: transmorph-large
checkpointing: false
