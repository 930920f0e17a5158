_target_: own.TwoScales
width: 16
