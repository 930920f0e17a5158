# @package loss.similarity
_target_: transmorph.losses.MutualInformation.paper
