# @package loss.similarity
_target_: transmorph.losses.NeighbourGraph
fresh: true
