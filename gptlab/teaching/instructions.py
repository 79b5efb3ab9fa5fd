"""What a teacher is told, to write questions on a fact and to answer them. A small one needs the examples."""

from collections.abc import Iterable

from gptlab.data.chat.conversations import Conversation, Turn

QUESTIONS_IN_A_LIST = 4

_FOR_QUESTIONS = (
    f"You write {QUESTIONS_IN_A_LIST} different questions that the fact answers, in the fact's language. Ask "
    "about each of its details, as someone would who has not seen it: name the subject, and vary the words."
)
_FOR_ANSWERS = "Answer the question in a few words from the passage. If it is not there, say: unknown"

_LIBRARY = (
    "Eastfield Library: Loans\nMembers can borrow up to 12 books for three weeks. A late book costs 20 pence "
    "a day, and is reported to Priya Nair after a month."
)
_OVEN = (
    "Using the oven\nLet it cool before cleaning. Error E7 means that the door is open, so close it and "
    "press Start."
)
_QUESTION_EXAMPLES = (
    (
        _LIBRARY,
        "A late book costs 20 pence a day, and is reported to Priya Nair after a month.",
        "1. What is the fine for an overdue library book?\n2. Who is told about books that are late?\n"
        "3. When does a late book get reported?\n4. How much do I pay per day if I return a book late?",
    ),
    (
        _OVEN,
        "Error E7 means that the door is open, so close it and press Start.",
        "1. What does error E7 mean?\n2. My oven shows E7, what should I do?\n"
        "3. Which error code appears when the oven door is open?\n"
        "4. Which button do I press after an E7 error?",
    ),
)
_ANSWER_EXAMPLES = (
    (_LIBRARY, "How long may I keep a library book?", "three weeks"),
    (_OVEN, "What does error E7 mean?", "the door is open"),
    (_LIBRARY, "Who is told about books that are late?", "Priya Nair"),
)


def _with_examples(instruction: str, examples: Iterable[tuple[str, str]], last: str) -> Conversation:
    turns = [Turn("system", instruction)]
    for asked, answered in examples:
        turns += [Turn("user", asked), Turn("assistant", answered)]
    return Conversation([*turns, Turn("user", last)])


def asking_for_questions(passage: str, fact: str) -> Conversation:
    def asking(passage: str, fact: str) -> str:
        return f"Passage: {passage}\n\nFact: {fact}\n\nWrite {QUESTIONS_IN_A_LIST} questions on this fact."

    examples = ((asking(text, sentence), questions) for text, sentence, questions in _QUESTION_EXAMPLES)
    return _with_examples(_FOR_QUESTIONS, examples, asking(passage, fact))


def with_passage(passage: str, question: str) -> str:
    return f"Passage: {passage}\n\nQuestion: {question}"


def asking_for_an_answer(passage: str, question: str) -> Conversation:
    examples = ((with_passage(text, asked), answer) for text, asked, answer in _ANSWER_EXAMPLES)
    return _with_examples(_FOR_ANSWERS, examples, with_passage(passage, question))
