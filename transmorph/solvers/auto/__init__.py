"""Every data-dependent decision of the default registration, with its thresholds.

`analysis` measures a pair, by means of `modality`, `sharpness` and `masking`. From that analysis, `dense` (with
`schedule`) and `parametric` configure the stages. `acceptance` selects the transform model by the evidence in
`agreement` and `local_motion`. `deformation` runs the dense solver, and between its levels applies the tests of
`outliers` and `subject`.
"""
