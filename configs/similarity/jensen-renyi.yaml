# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.JensenRenyi, _partial_: true}
weight: 0.5
intensity_range: [0, 1]
