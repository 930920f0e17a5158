encoder_channels: [16, 32]
decoder_channels: [32, 32, 16, 16]
half_resolution: true
passes: [2, 1, 1]
cues: true
