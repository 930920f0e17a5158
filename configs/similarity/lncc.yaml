# @package loss.similarity
_target_: transmorph.losses.LocalNCC
intensity_range: [0, 1]
