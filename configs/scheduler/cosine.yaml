_target_: transmorph.training.schedulers.CosineDecay
warmup: 0.0  # fraction of the budget with a linear warmup
