# MONAI's RegUNet, as a baseline. It needs the extra `monai`.
name: monai-regunet
num_channel_initial: 16
depth: 3
