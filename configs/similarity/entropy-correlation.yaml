# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.EntropyCorrelation, _partial_: true}
weight: 2
intensity_range: [0, 1]
