"""Components of the initialization stages: isotropic resampling, point-set fitting and keypoint detection."""
