# @package loss.similarity
_target_: transmorph.losses.MutualInformation
intensity_range: [0, 1]
