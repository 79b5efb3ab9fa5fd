defaults:
  - generate_defaults
  - command
  - _self_
  - gpu: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Sample text from a trained run, or fill a table with its answers.

        gptlab generate run=outputs/a prompt="Once upon a time"
        gptlab generate run=outputs/a max_tokens=500 temperature=0.7 top_k=50 top_p=0.9 seed=1
        gptlab generate run=outputs/a data.path=new.csv to=filled.csv

        run  weights    the run's folder; auto for its result, or latest or best
        base            in place of run: any Hugging Face model, or an adapter
        prompt  system  the text to continue, or the question; a chat model's system prompt
        raw=true        do not wrap it in a fine-tuned run's template
        max_tokens      the most tokens to add (200)
        temperature     higher is more varied; auto is 0 for labels, JSON or answers by heart, else 0.8
        top_k  top_p    draw from the k likeliest tokens, or from those that add up to p
        min_p  repetition_penalty  stop   a floor on a token's chance; fewer repeats; a text to end at
        prompts         a file with a prompt on each line or row, or - for stdin
        data.path  to   a table, and a new .csv, .xlsx, .jsonl or .parquet file for it with the answers
        chat=true       keep a conversation
        quantize=int8   hold the weights in 8 bits
        seed            makes the text repeatable
        gpu=cpu         where to run
        json=true       print the text, its token ids and the speed as JSON
