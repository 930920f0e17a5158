# @package loss.similarity
_target_: transmorph.losses.LocalNCC.paper
