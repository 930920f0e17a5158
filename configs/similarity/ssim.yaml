# @package loss.similarity
_target_: transmorph.losses.SSIM
intensity_range: [0, 1]
