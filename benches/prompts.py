"""Prompts of the kinds that people send. A language model wrote them."""

CHAT = [
    "Why is the sky blue during the day and red at sunset?",
    "Give me five tips for sleeping better.",
    "I have eggs, rice and spinach. What can I cook tonight?",
    "Explain the difference between a virus and a bacterium to a ten-year-old.",
    "Write a short email asking my landlord to repair the heating.",
    "Tell me a story about a lighthouse keeper who is afraid of the dark.",
]
CODE = [
    "Write a Python function that checks whether a string is a palindrome.",
    "Write a SQL query for the three customers with the highest total orders, and explain it.",
    "Implement binary search in C.",
    "Write a bash script that renames every .jpeg file in a folder to .jpg.",
    "Write a JavaScript function that debounces another function.",
]
PASSAGES = [
    "The town council met on Tuesday to discuss the old railway bridge, which has been closed "
    "since an inspection in March found rust in two of its supports. Repairs would cost about two"
    " million pounds and take a year, while a new bridge would cost three times as much. Shop "
    "owners said that the closure has halved their trade. The council will vote next month.",
    "Honey bees tell each other where flowers are by dancing. A forager that returns to the hive "
    "runs in a straight line while shaking its body, and then circles back. The angle of the line"
    " shows the direction of the flowers relative to the sun, and its length shows their "
    "distance. Other bees follow the dancer closely, and then fly out to look for themselves.",
    "Hi team, the release planned for Friday has moved to next Wednesday, because the payment "
    "tests still fail on older phones. Support has been told, and the announcement is on hold. "
    "Please finish your reviews by Monday evening, and do not merge anything new until the "
    "release is out. If you are away next week, tell me who can answer for your part.",
    "A sourdough starter is a mixture of flour and water in which wild yeast and bacteria live. "
    "The yeast makes the gas that lifts the bread, and the bacteria make the acid that gives it "
    "its taste. A starter must be fed with fresh flour every day if it is kept warm, or once a "
    "week in the fridge. It is ready to use when it doubles within six hours of a meal.",
    "Our quarterly revenue rose by eight percent, mostly because of strong sales in Asia. Costs "
    "rose by eleven percent, as shipping and wages both became dearer, so profit fell slightly. "
    "We opened four shops and closed one. For the rest of the year we expect slower growth, and "
    "we will delay the new warehouse until prices settle.",
]
FUNCTIONS = [
    "def average(values):\n    total = 0\n    count = 0\n    for value in values:\n"
    "        if value is not None:\n            total += value\n            count += 1\n"
    "    if count == 0:\n        return None\n    return total / count\n",
    "def read_settings(path):\n    settings = {}\n    with open(path) as file:\n"
    "        for line in file:\n            if '=' in line:\n"
    "                key, value = line.split('=', 1)\n"
    "                settings[key.strip()] = value.strip()\n    return settings\n",
]
_TYPOS = [(" the ", " teh "), (" and ", " adn "), (" because ", " becuase ")]


def _with_typos(text):
    for right, wrong in _TYPOS:
        text = text.replace(right, wrong, 1)
    return text


_EDITS = [
    "Fix the spelling mistakes, and change nothing else:\n\n{}",
    "Copy this text exactly, with its typos corrected:\n\n{}",
]
_REFACTORS = [
    "Rename this function to `run`, and show the code:",
    "Add type hints to this function, and show the code:",
    "Add a comment above the loop, and show the code:",
    "Add a print statement before the last line, and show the code:",
    "Rename the argument to `source`, and show the code:",
]
EDITS = [form.format(_with_typos(each)) for form in _EDITS for each in PASSAGES]
EDITS += [f"{task}\n\n```python\n{each}```" for task in _REFACTORS for each in FUNCTIONS]
VARIED = [*CHAT, *CODE, *(f"Summarise this:\n\n{each}" for each in PASSAGES), *EDITS[::5]]
