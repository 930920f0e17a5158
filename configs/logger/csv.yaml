csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: null  # null is out/logs
  name: ""
  version: null   # null is the next unused number
