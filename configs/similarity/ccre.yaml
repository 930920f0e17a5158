# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.CCRE, _partial_: true}
weight: 4
intensity_range: [0, 1]
