name: ${transmorph.job_name:${out}}  # A later command finds the queued jobs of `out` by this name.
