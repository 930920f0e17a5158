# @package loss.similarity
_target_: transmorph.losses.Weighted
kind: {_target_: transmorph.losses.NormalisedGradientFields, _partial_: true}
weight: 2
