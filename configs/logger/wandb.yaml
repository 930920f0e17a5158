wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: null  # null is out/logs
  offline: true   # false uploads the scores and the config, which has the paths of the data
  project: transmorph
  name: null
  entity: null
  group: null
