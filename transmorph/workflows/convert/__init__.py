"""The `convert` command: format conversion of images, transforms, volumes and checkpoints."""
