"""The outputs of `compare`: tables in CSV and LaTeX, figures in PDF, and one page."""
