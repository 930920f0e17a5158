"""Image preprocessing: CT and label-map detection, scanner padding, pyramids and network input."""
