defaults:
  - default
  - _self_

early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/score
  mode: max
  patience: 3  # validations without an improvement
  check_on_train_epoch_end: false
