_target_: torch.optim.Adamax
lr: 1.0e-4
weight_decay: 0.0
