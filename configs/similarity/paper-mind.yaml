# @package loss.similarity
_target_: transmorph.losses.MIND.paper
