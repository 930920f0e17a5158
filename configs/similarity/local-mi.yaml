# @package loss.similarity
_target_: transmorph.losses.LocalMutualInformation
intensity_range: [0, 1]
