"""What the speculation benchmarks ask. No question comes twice, since a lookup remembers answers."""

import ast
import random
import re
import sysconfig
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stoker_gateway.backend import Schema, Tool, Tools

FUNCTION_CHARACTERS = range(120, 420)
TOPICS = [
    "a harbour at dawn", "why bread rises", "a long walk in winter", "how maps were first made", "keeping bees",
    "the tides", "an old library", "learning the violin", "how glass is blown", "a mountain railway", "desert plants",
    "the first clocks", "a village market", "why leaves fall", "sailing at night", "how cheese ripens",
]  # fmt: skip
FORMS = ["three paragraphs", "a short essay", "a letter", "a diary entry", "a speech", "a story"]
CALLS = {
    ("get_weather", "city", "unit"): [
        "How warm is it in Reykjavik, in celsius?",
        "Give me the weather for Buenos Aires in fahrenheit.",
        "Is it cold in Ulaanbaatar today? Use celsius.",
        "What is the temperature in Cape Town, in celsius?",
    ],
    ("read_file", "path"): [
        "Show me what is in src/billing/invoice_totals.py.",
        "Read the file /etc/nginx/sites-enabled/default.",
        "Open docs/release_checklist.md for me.",
        "What does the file package.json contain?",
    ],
    ("send_email", "to", "subject", "body"): [
        "Tell ops@example.org that the nightly backup failed on the third disk.",
        "Email sales@example.com with the subject 'Renewal' and the body 'The contract ends on the first of May.'",
        "Send hr@example.net a mail to ask for two days off next week.",
        "Write to support@example.org: the printer on the second floor is out of toner again.",
    ],
    ("search_orders", "customer", "status"): [
        "Find the cancelled orders of Harbour Supplies Limited.",
        "Which orders of Northwind Traders are still pending?",
        "List the shipped orders for Blue Finch Bakery.",
        "Search for refunded orders from Alpine Cycle Works.",
    ],
    ("run_query", "database", "sql"): [
        "In the database shop, run SELECT name, price FROM products WHERE stock = 0",
        "Run this on analytics: SELECT day, COUNT(*) FROM visits GROUP BY day",
        "Count the rows of the table invoices in the database finance.",
        "On the database crm, execute DELETE FROM sessions WHERE expired = true",
    ],
    ("create_event", "title", "date", "room"): [
        "Schedule 'Quarterly planning' on 2027-02-09 in the room Aurora.",
        "Put a design review in my calendar for 2027-03-22, room 4B.",
        "Create an event called Onboarding for new engineers on 2027-01-11 in the library.",
        "Add the event 'Budget sign-off' on 2027-06-30 in the boardroom.",
    ],
}


@dataclass(frozen=True)
class Question:
    text: str
    opening: str = ""  # of its answer
    sign: str = ""  # what an answer holds if the model did as it was told; a small one may only copy
    tools: Tools = field(default_factory=Tools)


@dataclass(frozen=True)
class Case:
    name: str
    target: float  # tokens/s on over off
    batches: list[list[Question]]  # each is asked at once


def library_functions() -> list[str]:
    """Short ones, of this Python's standard library, in a fixed order."""
    found = set()
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        lines = (source := path.read_text(errors="replace")).split("\n")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                found.add(textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno])))
    return sorted(text for text in found if len(text) in FUNCTION_CHARACTERS)


def tool(name: str, *arguments: str) -> Tool:
    schema = {"type": "object", "properties": {each: {"type": "string"} for each in arguments}, "required": arguments}
    function = {"name": name, "description": name.replace("_", " "), "parameters": schema}
    return Tool(name, {"type": "function", "function": function}, Schema(schema, name))


def about_code(order: str, function: str, opening: str, sign: str = "") -> Question:
    return Question(f"{order}\n\n```python\n{function}\n```", f"```python\n{opening}", sign)


def renamings(functions: list[str]) -> Iterator[Question]:
    """Each answer is begun with the new signature, or a small model would only copy."""
    for function in functions:
        if signature := re.match(r"(def \w+\((?:self, )?)(?!self\b|cls\b)(\w+)(.*:)\n", function):
            before, old, after = signature.groups()
            if len(re.findall(rf"\b{old}\b", function[signature.end() :])) >= 2:
                order = f"Rename the parameter `{old}` to `given` in this code."
                yield about_code(order, function, f"{before}given{after}", "given")


def cases() -> list[Case]:
    functions, tools = library_functions(), Tools(tuple(tool(*each) for each in CALLS))
    random.Random(1).shuffle(functions)
    copying = [about_code("Repeat this code exactly.", each, "def") for each in functions[:8]]
    calls = [Question(texts[turn], sign=name, tools=tools) for turn in range(4) for (name, *_), texts in CALLS.items()]
    prose = [Question(f"Write {form} about {topic}.") for form in FORMS for topic in TOPICS]
    return [
        Case("copying", 2.0, [[each] for each in copying]),
        Case("edits", 1.5, [[each] for each in renamings(functions[8:])][:8]),
        Case("tool calls", 1.5, [[each] for each in calls]),
        Case("prose", 0.95, [[each] for each in prose[:8]]),
        Case("8 streams", 0.95, [prose[8:16], prose[16:24], prose[24:32]]),
        Case("32 streams", 0.95, [prose[32:64], prose[64:]]),
    ]
