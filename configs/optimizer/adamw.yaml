_target_: torch.optim.AdamW
lr: 1.0e-4
weight_decay: 0.01
amsgrad: true
