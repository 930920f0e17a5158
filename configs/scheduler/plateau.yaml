# @package _global_
# Lowers the learning rate when val/loss stops improving. Lightning steps it by epoch, so every epoch is validated.
scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  factor: 0.5
  patience: 10  # epochs
trainer:
  check_val_every_n_epoch: 1
