_target_: torch.optim.SGD
lr: 1.0e-2
weight_decay: 0.0
momentum: 0.9
