"""The base and the examples of a fine-tune that starts or goes on."""

from dataclasses import replace
from itertools import islice

from gptlab.config.schema import TrainConfig
from gptlab.data.examples import Examples
from gptlab.data.readers.listing import MissingData
from gptlab.data.tokens import DataFacts
from gptlab.data.watching import Watcher, unwatched
from gptlab.errors import UserError
from gptlab.hf.base import Base
from gptlab.hf.chat import Chat
from gptlab.hf.prepared import PreparedExamples, prepare_examples
from gptlab.hf.shape import base_shape
from gptlab.hf.tuned import base_of, find_base
from gptlab.model.base_shape import BaseShape
from gptlab.runs.same_data import changed_data, differences, places_to_try
from gptlab.runs.start import Start


def examples_for(start: Start, watcher: Watcher = unwatched) -> PreparedExamples:
    config = start.request.config
    if not (start.run and start.record):
        base = find_base(config.base or "")
        return prepare_examples(config, base, Chat.choose(base.tokenizer(), base.end_tokens()), watcher)
    base, chat = base_of(start.run)
    config = replace(config, train=replace(config.train, seq_len=start.record["settled"]["train"]["seq_len"]))
    refusals: list[UserError] = []
    for attempt in places_to_try(config.data, start.record):
        try:
            data = prepare_examples(replace(config, data=attempt), base, chat, watcher)
        except MissingData as error:
            refusals.append(
                UserError(f"{error} If the run's examples have moved, give their place as data.path.")
            )
            continue
        if not (changes := differences(DataFacts.from_dict(start.record["data"]), data.facts)):
            return data
        refusals.insert(0, changed_data(str(start.run.path), changes, "base"))
    raise refusals[0]


def shape_for(base: Base, config: TrainConfig, examples: Examples, seq_len: int) -> BaseShape:
    sample = list(islice(examples, 200))
    share = sum(int(example.labelled.sum()) for example in sample) / sum(
        len(example.ids) for example in sample
    )
    return base_shape(base, config, seq_len, examples.lengths, share)
