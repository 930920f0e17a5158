# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.SAD, _partial_: true}
weight: 3
