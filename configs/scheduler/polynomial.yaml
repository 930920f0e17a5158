_target_: transmorph.training.schedulers.PolynomialDecay
power: 0.9   # the learning rate is scaled by (1 - fraction of the budget spent) ** power
warmup: 0.0  # fraction of the budget with a linear warmup
