"""The `segment` command: masks and label maps from one image."""
