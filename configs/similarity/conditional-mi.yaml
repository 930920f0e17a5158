# @package loss.similarity
_target_: transmorph.losses.ConditionalMutualInformation
intensity_range: [0, 1]
