"""Registration networks, their layers and their file formats."""
