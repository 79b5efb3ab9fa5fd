"""Cues: made-up questions of a few of a fact's words, which lead a model to that fact by any of them.

A teacher's questions leave many of a fact's words out, and a model learns to go by just those that they have.
People's questions then miss. Each step makes new cues, so none is learned by heart.
"""

import random
from collections import defaultdict
from functools import lru_cache
from itertools import takewhile

import numpy as np

from gptlab.data.examples.store import Tokens
from gptlab.datasets.dataset import spread
from gptlab.judging.keywords import SMALL_WORDS, keywords
from gptlab.teaching.dataset import TaughtDataset
from gptlab.teaching.rows import answers_and_sources

_SAMPLED_OPENINGS, _TRIES = 200, 8
_MARKS = '.,;:!?()"“”'


class Cues:
    def __init__(self, data: TaughtDataset) -> None:
        self._prompter, self._seq_len, decode = data.prompter(), data.seq_len, data.prompter().decode
        self._facts = list({example.targets.tobytes(): example.targets for example in data.train}.values())
        self._texts = [decode(fact.tolist(), special=False) for fact in self._facts]
        headings = {
            answer: source.partition(", ")[2] for answer, source in answers_and_sources(data.rows_file)
        }
        self._headings = [headings.get(text.strip(), "") for text in self._texts]
        self._facts_with = defaultdict[str, set[int]](set)
        for number, (text, heading) in enumerate(zip(self._texts, self._headings, strict=True)):
            for keyword in keywords(text) | keywords(heading):
                self._facts_with[keyword].add(number)
        examples = (data.train[number] for number in spread(len(data.train), _SAMPLED_OPENINGS))
        prompts = (decode(example.ids[~example.labelled].tolist()) for example in examples)
        self._openings = [_opening(data.chat.template.question_in(prompt)) for prompt in prompts]

    def examples(self, first: int, count: int, seed: int) -> list[Tokens]:
        """The cues of those numbers, each with its fact. Every fact has one before any has a second."""
        examples = []
        for number in range(first, first + count):
            generator = random.Random(f"{seed} {number}")
            round_number, place = divmod(number, len(self._facts))
            fact = int(_permutation(len(self._facts), seed, round_number)[place])
            if cue := self._cue(fact, generator):
                prompt = self._prompter.prompt_ids(cue)
                ids = np.array([*prompt, *self._facts[fact]], dtype=np.int64)
                if len(ids) <= self._seq_len:
                    examples.append(Tokens(ids, np.arange(len(ids)) >= len(prompt)))
        return examples

    def _cue(self, fact: int, generator: random.Random) -> str | None:
        """A few words in a row, or keywords of it and its heading. None if other facts have them too."""
        words, heading = (
            [word.strip(_MARKS) for word in text.split()]
            for text in (self._texts[fact], self._headings[fact])
        )
        telling, telling_in_heading = list(filter(keywords, words)), list(filter(keywords, heading))
        for _ in range(_TRIES):
            if generator.random() < 0.4:
                start = generator.randrange(max(1, len(words) - 2))
                chosen = words[start : start + generator.randint(3, 6)]
            else:
                chosen = generator.sample(telling, min(len(telling), generator.randint(1, 3)))
                if telling_in_heading and (len(chosen) < 2 or generator.random() < 0.3):
                    chosen.insert(generator.randint(0, len(chosen)), generator.choice(telling_in_heading))
            text = " ".join(chosen)
            holders = sorted((self._facts_with[keyword] for keyword in keywords(text)), key=len)
            if holders and set.intersection(*holders) == {fact}:
                text = text.lower() if generator.random() < 0.7 else text
                return f"{generator.choice(self._openings)} {text}?".strip()
        return None


@lru_cache(2)
def _permutation(count: int, seed: int, round_number: int) -> np.ndarray:
    return np.random.default_rng([seed, round_number]).permutation(count)


def _opening(question: str) -> str:
    """As in "How often do": its first word, and the small words that follow."""
    first, *others = question.split() or [""]
    return " ".join([first, *takewhile(lambda word: word.lower() in SMALL_WORDS, others)]) if others else ""
