# A narrow backbone that runs several passes, coarse to fine. The other files here adapt it to each network.
embed_dim: 24
depths: [2, 2]
heads: [2, 4]
window: 4
mlp_ratio: 2.0
head_channels: 16
drop_path: 0.0
half_resolution: true
passes: [2, 1, 1]
cues: true
