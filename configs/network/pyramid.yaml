name: pyramid
checkpointing: false
