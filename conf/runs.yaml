defaults:
  - runs_defaults
  - command
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      List the runs under a folder: kind, base, data, status, progress and result.

        gptlab runs                 under outputs/, or under this folder if it has none
        gptlab runs outputs/sweep   under another folder

        json=true   print the list as JSON
