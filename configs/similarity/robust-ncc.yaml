# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.RobustNCC, _partial_: true}
weight: 3
intensity_range: [0, 1]
