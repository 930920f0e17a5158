"""Linear stages: translation, rigid, similarity and affine."""
