mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  tracking_uri: null  # null is out/logs/mlflow.db; a server receives the config, which has the paths of the data
  experiment_name: transmorph
  run_name: null
