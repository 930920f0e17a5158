# @package loss.similarity
_target_: transmorph.losses.CorrelationRatio
intensity_range: [0, 1]
