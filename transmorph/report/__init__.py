"""HTML reports, PNG previews and the interactive stroke editor."""
