defaults:
  - prepare_defaults
  - command
  - _self_
  - gpu: auto
  - model: auto
  - data: python
  - optim: muon
  - parallel: auto
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Tokenize a corpus ahead of time, and describe it. `train` then starts from the cache.

        gptlab prepare data.path=books/ data.tokenizer=bpe
        gptlab prepare "data.path=crawl/*.jsonl.zst" data.text_field=body data.skip_bad_rows=true
        gptlab prepare data=fineweb_edu data.max_tokens=200000000
        gptlab prepare data.mix=books/:3,code/:1

        data.path           files, folders or globs: text, JSON, tables, documents and more
        data.hub            a Hugging Face data set to stream
        data.text_field     the field that holds the text, where that is not clear
        data.encoding       of files that are not Unicode, such as cp1252
        data.tokenizer      auto, char, byte, bpe, or a Hugging Face name or folder
        data.vocab_size     the size of a bpe vocabulary
        data.max_tokens     a cap on how much is read
        data.val_fraction   the share held out; or data.val_path
        dump=FILE           write out exactly what is trained on
        json=true           print the facts as JSON
