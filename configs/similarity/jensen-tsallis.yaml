# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.JensenTsallis, _partial_: true}
weight: 2.5
intensity_range: [0, 1]
