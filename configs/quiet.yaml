# All results are written to `out`, so Hydra's own output directory and log are disabled.
hydra:
  job:
    name: transmorph
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: ""
  help:
    template: |
      ${hydra.help.header}
      Set options as name=value. With -m, comma-separated values define a sweep, written to DIR/<job>/.
      Options and their defaults (??? is required):

      $CONFIG
