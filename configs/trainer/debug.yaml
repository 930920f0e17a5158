# Three steps, with the operation that produces a NaN named and the time of each hook printed.
defaults:
  - default
  - _self_

max_steps: 3
log_every_n_steps: 1
detect_anomaly: true
profiler: simple
