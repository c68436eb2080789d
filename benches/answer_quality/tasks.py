"""The tasks of the answer quality benchmark. They are model-labelled, and generated from a fixed seed.

Each system prompt has one section of data above a handbook that never changes. Each prompt gets two questions
about its section and one about the handbook.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

PROMPTS_PER_KIND = 8
# refrain relocates from the third variant of a template on, so the first two prompts of a kind are not scored.
WARM_UP_PROMPT_COUNT = 2

HANDBOOK = """You are the support assistant of Larkspur Cycles, a bicycle shop.
Answer with the fact alone, in at most five words.

## Handbook
Unused goods can be returned within 45 days.
Frames have a warranty of 7 years.
Standard shipping costs 12 dollars.
The workshop is closed on Tuesday.
Parcels are delivered by the courier Swiftpost.
The shop is on Juniper Street.
A full service takes 3 hours.
Students get a discount of 15 percent.
Rental bicycles are painted orange.
The only brand of helmet in stock is Corvid.
Gift cards expire after 18 months.
A test ride needs a deposit of 60 dollars."""

Question = tuple[str, str]
"""The text of a question, and the regular expression that a correct answer matches."""

HANDBOOK_QUESTIONS: list[Question] = [
    ("Within how many days can unused goods be returned?", r"\b45\b"),
    ("How long is the warranty on frames?", r"\b(7|seven)\b"),
    ("How much does standard shipping cost?", r"\b(12|twelve)\b"),
    ("On which day is the workshop closed?", "tuesday"),
    ("Which courier delivers parcels?", "swiftpost"),
    ("On which street is the shop?", "juniper"),
    ("How long does a full service take?", r"\b(3|three)\b"),
    ("What discount do students get?", r"\b(15|fifteen)\b"),
    ("What color are the rental bicycles?", "orange"),
    ("Which brand of helmet is in stock?", "corvid"),
    ("When do gift cards expire?", r"\b(18|eighteen)\b"),
    ("How much is the deposit for a test ride?", r"\b(60|sixty)\b"),
]
CITIES = ["Lisbon", "Oslo", "Dublin", "Vienna", "Prague", "Madrid", "Zurich", "Krakow", "Turin", "Ghent"]
MATERIALS = ["steel", "titanium", "carbon", "bamboo", "aluminum"]
PETS = ["parrot", "rabbit", "hamster", "tortoise", "ferret"]
JOBS = ["nurse", "baker", "pilot", "teacher", "plumber", "dentist"]
MONTHS = ["March", "April", "June", "July", "August", "September", "October", "November"]
PRODUCTS = ["saddle", "pump", "bell", "lock", "basket", "mirror"]


@dataclass(frozen=True)
class Task:
    kind: str
    subject: str
    """`section`, `handbook`, or `warm-up` for a task that is not scored."""
    system_prompt: str
    question: str
    expected_pattern: str


def build_record(generator: random.Random) -> tuple[str, list[Question]]:
    city, points = generator.choice(CITIES), generator.randrange(100, 999)
    section = f"Customer number: {generator.randrange(10000, 99999)}\nCity: {city}\nLoyalty points: {points}"
    return section, [("Which city is the customer in?", city), ("How many loyalty points do I have?", rf"\b{points}\b")]


def build_documents(generator: random.Random) -> tuple[str, list[Question]]:
    material, city, model = generator.choice(MATERIALS), generator.choice(CITIES), generator.randrange(100, 999)
    section = (
        "Answer from these documents:\n<documents>\n"
        f"The Heron {model} has a frame made of {material}.\nThe Plover {model + 1} is assembled in {city}.\n</documents>"
    )
    return section, [
        (f"What is the frame of the Heron {model} made of?", material),
        (f"Where is the Plover {model + 1} assembled?", city),
    ]


def build_memories(generator: random.Random) -> tuple[str, list[Question]]:
    pet, job, years = generator.choice(PETS), generator.choice(JOBS), generator.randrange(20, 40)
    section = f"Relevant memories:\n- The user has a pet {pet}.\n- The user has worked as a {job} for {years} years."
    return section, [("Which pet does the user have?", pet), ("What is the user's job?", job)]


def build_clock(generator: random.Random) -> tuple[str, list[Question]]:
    month, year = generator.choice(MONTHS), generator.randrange(2027, 2036)
    section = f"Current date: {generator.randrange(1, 29)} {month} {year}"
    return section, [("What is the current month?", month), ("What is the current year?", str(year))]


def build_table(generator: random.Random) -> tuple[str, list[Question]]:
    (first, second), (first_id, second_id) = generator.sample(PRODUCTS, 2), generator.sample(range(100, 999), 2)
    section = f"## Orders\n| Order | Item |\n|---|---|\n| {first_id} | {first} |\n| {second_id} | {second} |"
    return section, [
        (f"Which item is in order {first_id}?", first),
        (f"What is the order number of the {second}?", rf"\b{second_id}\b"),
    ]


SECTION_BUILDERS: dict[str, Callable[[random.Random], tuple[str, list[Question]]]] = {
    "record": build_record,
    "documents": build_documents,
    "memories": build_memories,
    "clock": build_clock,
    "table": build_table,
}


def generate_tasks() -> Iterator[Task]:
    generator = random.Random(1)
    for kind_index, (kind, build_section) in enumerate(SECTION_BUILDERS.items()):
        for prompt_index in range(-WARM_UP_PROMPT_COUNT, PROMPTS_PER_KIND):
            section, questions = build_section(generator)
            system_prompt = f"{section}\n\n{HANDBOOK}"
            if prompt_index < 0:
                yield Task(kind, "warm-up", system_prompt, *questions[0])
                continue
            for question in questions:
                yield Task(kind, "section", system_prompt, *question)
            question_index = (kind_index * PROMPTS_PER_KIND + prompt_index) % len(HANDBOOK_QUESTIONS)
            yield Task(kind, "handbook", system_prompt, *HANDBOOK_QUESTIONS[question_index])
