"""Dense deformable stages: multi-resolution solver, update rules, search, sliding and subvoxel refinement."""
