# Arguments of Lightning's Trainer. Add any other as in +trainer.accumulate_grad_batches=2.
gradient_clip_val: null
log_every_n_steps: 10
inference_mode: false  # Tensors that validation caches are reused in training.
num_sanity_val_steps: 0
enable_model_summary: false
enable_progress_bar: false  # The run has its own, which also covers a budget in minutes.
# If set, these replace steps, epochs, minutes, device, devices, nodes and precision.
max_steps: null
max_epochs: null
max_time: null
accelerator: null
devices: null
num_nodes: null
precision: null
