# @package loss.similarity
_target_: transmorph.losses.ConditionalCorrelationRatio
intensity_range: [0, 1]
