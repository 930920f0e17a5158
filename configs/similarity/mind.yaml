# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.MIND, _partial_: true}
weight: 3
