tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: null  # null is out/logs
  name: ""
  version: null   # null is the next unused number
  default_hp_metric: false
