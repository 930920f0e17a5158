_target_: torch.optim.Adam
lr: 1.0e-4
weight_decay: 0.0
amsgrad: true
