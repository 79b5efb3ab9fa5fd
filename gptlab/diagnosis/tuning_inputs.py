"""What a fine-tune's diagnosis plans for: the model's config, and the examples if there are any."""

import logging

from gptlab.config.schema import TrainConfig
from gptlab.data.tokens import DataFacts
from gptlab.hf.prepared import PreparedExamples
from gptlab.hf.shape import base_shape
from gptlab.hf.starting import shape_for
from gptlab.hf.tuned import find_base
from gptlab.model.base_shape import BaseShape

log = logging.getLogger(__name__)

ASSUMED_EXAMPLES, ASSUMED_LIMIT = 500, 1024


def tuning_inputs(config: TrainConfig, data: PreparedExamples | None) -> tuple[DataFacts, BaseShape]:
    if data:
        return data.facts, shape_for(data.base, config, data.train, data.seq_len)
    base, asked = find_base(config.base or ""), config.train.seq_len
    limit = min(ASSUMED_LIMIT, base.most_positions or ASSUMED_LIMIT) if asked == "auto" else asked
    log.info("With no examples to read, the plan is for %d of up to %d tokens.", ASSUMED_EXAMPLES, limit)
    lengths = [limit if number % 10 == 0 else max(2, limit // 4) for number in range(ASSUMED_EXAMPLES)]
    shape, tokens = base_shape(base, config, limit, lengths, 0.5), sum(lengths)
    return DataFacts.assumed(tokens, tokens // 10, shape.vocab_size, ASSUMED_EXAMPLES), shape
