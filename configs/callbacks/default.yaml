# Add any Lightning callback as in +callbacks.NAME={_target_:...}. The checkpoint last.ckpt is always saved.
best:  # The first ModelCheckpoint selects the weights of model.safetensors.
  _target_: transmorph.training.checkpoints.BestCheckpoint  # It takes the arguments of ModelCheckpoint.
  dirpath: null       # null is out/checkpoints
  filename: best
  monitor: val/score  # Dice if there are labels, else the negative landmark error, else the negative loss
  mode: max
  save_top_k: 1
  save_weights_only: true
  save_on_train_epoch_end: false
images:
  _target_: transmorph.training.visualization.ComparisonImageLogger
