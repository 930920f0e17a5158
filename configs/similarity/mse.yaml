# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.MSE, _partial_: true}
weight: 5
