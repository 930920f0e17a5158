"""HTML reports: the page of one registration, and the cohort index with its thumbnails."""
