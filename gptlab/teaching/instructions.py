"""What a teacher is told, to write questions on a fact and to answer them. A small one needs the examples."""

from collections.abc import Iterable

from gptlab.data.chat.conversations import Conversation, Turn

QUESTIONS_IN_A_LIST = 4

# They are short, since every token of a reply attends to all of theirs.
_FOR_QUESTIONS = (
    f"Write {QUESTIONS_IN_A_LIST} different questions that the fact answers, in its language. Cover each "
    "detail, name the subject, and vary the words."
)
_FOR_ANSWERS = "Answer with a few words from the passage."
EXAMPLES_SUBJECTS = "library book Priya Nair ferry ferries Skarn pier"  # which a small teacher carries over
_QUESTION_EXAMPLES = (
    (
        "Library",
        "A late book costs 20 pence a day, and is reported to Priya Nair after a month.",
        "1. What is the fine for a late book?\n2. Who is told about overdue books?\n"
        "3. When does a late book get reported?\n4. How much do I pay if I return a book late?",
    ),
    (
        "Ferries",
        "The ferry to Skarn leaves from the green pier at 08:40.",
        "1. When does the Skarn ferry leave?\n2. Where do I catch the boat to Skarn?\n"
        "3. What colour is the ferry's pier?\n4. How do I get to Skarn in the morning?",
    ),
)
_ANSWER_EXAMPLES = (
    ("Members can borrow 12 books for three weeks.", "How long may I keep a book?", "three weeks"),
    ("Let the oven cool. Error E7 means an open door.", "What does E7 mean?", "an open door"),
)


def _with_examples(instruction: str, examples: Iterable[tuple[str, str]], last: str) -> Conversation:
    turns = [Turn("system", instruction)]
    for asked, answered in examples:
        turns += [Turn("user", asked), Turn("assistant", answered)]
    return Conversation([*turns, Turn("user", last)])


def asking_for_questions(topic: str, fact: str) -> Conversation:
    """Shown the whole passage, a small teacher mixes its facts up in one question."""

    def asking(topic: str, fact: str) -> str:
        return f"Topic: {topic or 'none'}\nFact: {fact}"

    examples = ((asking(*example), questions) for *example, questions in _QUESTION_EXAMPLES)
    return _with_examples(_FOR_QUESTIONS, examples, asking(topic, fact))


def with_passage(passage: str, question: str) -> str:
    return f"Passage: {passage}\n\nQuestion: {question}"


def asking_for_an_answer(passage: str, question: str) -> Conversation:
    examples = ((with_passage(text, asked), answer) for text, asked, answer in _ANSWER_EXAMPLES)
    return _with_examples(_FOR_ANSWERS, examples, with_passage(passage, question))
