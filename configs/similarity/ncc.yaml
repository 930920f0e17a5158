# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.NCC, _partial_: true}
weight: 2
