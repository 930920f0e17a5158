direction: maximize
max_failure_rate: 1.0
sampler:
  seed: 0  # The same command then repeats its trials, and so skips the finished ones.
