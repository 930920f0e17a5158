# @package loss.similarity
_target_: transmorph.losses.AlphaMutualInformation
intensity_range: [0, 1]
