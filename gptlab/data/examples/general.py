"""Prompts on everyday subjects. A base's answers to them are the general text that it is compared on."""

from gptlab.data.chat.tokenizer import Chat

# Forgetting is measured on these, and nothing is ever trained on them.
MEASURED = (
    "Why do leaves change colour in autumn?",
    "Write a short poem about a river.",
    "Write a Python function that reverses a string.",
    "Who was Marie Curie?",
    "What is 15% of 80? Show your steps.",
    "I feel nervous about a job interview. Any advice?",
    "Translate into French: The library opens at nine.",
    "Suggest a simple dinner with rice and eggs.",
)
# `finetune.memorize` holds the model to its base on these.
HELD = (
    "How do vaccines work?",
    "Tell me a story about a fox.",
    "What is the capital of Australia?",
    "Explain recursion to a beginner.",
    "Hello! How is your day going?",
    "Draft an email asking for a day off.",
    "What caused the First World War?",
    "Solve 3x + 5 = 20.",
    "List five animals that live in the sea.",
    "How can I sleep better?",
    "Write an SQL query that counts the rows of a table.",
    "What is the difference between weather and climate?",
    "Correct this sentence: She go to school yesterday.",
    "Is Pluto a planet?",
    "Plan a weekend in Rome.",
    "How do you say thank you in German?",
    "Tell me a joke.",
    "What does inflation mean?",
    "My friend is angry with me. What should I do?",
    "Describe a sunset in two sentences.",
    "How far away is the Moon?",
    "Summarize Romeo and Juliet.",
    "Write a JavaScript loop that prints 1 to 10.",
    "How do I bake bread?",
    "Which is larger, 0.8 or 0.75?",
    "Who painted the Mona Lisa?",
    "Give me three ideas for a birthday present.",
    "Can dogs eat apples?",
    "What are the rules of chess?",
    "Compose a haiku on winter.",
    "Where does electricity come from?",
    "A train travels 120 km in two hours. How fast is it?",
)
_LONGEST_PROMPT = 256  # in tokens


def general_prompts(prompts: tuple[str, ...], chat: Chat, *, plain: bool) -> list[list[int]]:
    """In the template of the run. A model that continues text gets each prompt as a first line."""
    if plain:
        lines = chat.encode([f"{prompt}\n" for prompt in prompts])
        return [chat.start_ids() + ids or [chat.stop_id] for ids in lines]

    def rendered(*first: dict[str, str]) -> list[list[int]]:
        return chat.encode([chat.render([*first, {"role": "user", "content": text}]) for text in prompts])

    usual = rendered()
    # A long system prompt would cost more than all the rest, and is no general text.
    short = {"role": "system", "content": "You are a helpful assistant."}
    return usual if max(map(len, usual)) <= _LONGEST_PROMPT else rendered(short)
