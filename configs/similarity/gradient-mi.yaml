# @package loss.similarity
_target_: transmorph.losses.GradientMutualInformation
intensity_range: [0, 1]
