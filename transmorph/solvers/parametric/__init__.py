"""Parametric stages (projective, polynomial, B-spline), their optimizers and metric evaluation."""
