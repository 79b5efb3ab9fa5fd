defaults:
  - report_defaults
  - command
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Write a page that opens offline, with its plots as PNG beside it.

        gptlab report run=outputs/a                                finished, in progress or crashed
        gptlab report run=outputs/a compare=outputs/b,outputs/c    runs laid over each other
        gptlab report run=outputs/sweep                            speed, memory and loss by each key

        to          a file in place of the run's report.html
        json=true   print the paths as JSON
