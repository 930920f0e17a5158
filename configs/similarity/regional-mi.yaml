# @package loss.similarity
_target_: transmorph.losses.RegionalMutualInformation
intensity_range: [0, 1]
