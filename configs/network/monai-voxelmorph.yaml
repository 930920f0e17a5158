# MONAI's VoxelMorph with its defaults, as a baseline. It needs the extra `monai`.
name: monai-voxelmorph
integration_steps: 7
