# @package loss.similarity
_target_: transmorph.losses.SSIM.paper
