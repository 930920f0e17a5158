"""The TransMorph backbone and its variants."""
