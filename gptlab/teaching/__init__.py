"""A teacher's work, which is done before its student is loaded, and the rows that come of it.

| module | job |
|---|---|
| `teacher`, `local`, `server` | asking a model, on this machine or at a URL |
| `replies` | the cache of its replies |
| `answering` | rows for `finetune.task=distill`: its answers to prompts |
| `passages`, `questions` | rows for `finetune.task=documents`: its questions on the facts in some files |
| `rows`, `scores` | the file of those rows, and its likeliest tokens at each place |
| `dataset` | all of that as a run's data |
"""
