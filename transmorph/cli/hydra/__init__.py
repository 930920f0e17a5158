"""The Hydra entry points: `train` and `infer`."""
