import json

import pytest

from tests.workloads.data.rows import read

VIGGO = {"prompt": "{ref}", "response": "{mr}"}


@pytest.mark.parametrize(
    ("name", "keys", "rows"),
    [
        ("formats/dpo_chat.jsonl", {}, 12),
        ("formats/stock-train-hallucination.jsonl", {}, 96),
        ("formats/questions_gen_postgres.csv", {"prompt": r"{instructions}\n{question}", "response": "{query}"}, 210),
        ("viggo", {}, 5103),
        ("viggo/dataset_info.json", {}, 5103),
        ("viggo/train.jsonl", {}, 5103),
        ("viggo/val.jsonl", {}, 714),
        ("viggo/test.jsonl", {}, 1083),
        ("viggo/train.csv", VIGGO, 5103),
        ("viggo/valid.csv", VIGGO, 714),
        ("viggo/test.csv", VIGGO, 1083),
    ],
)
def test_no_row_is_lost(shared, name, keys, rows):
    assert len(read(shared / "data" / name, **keys)) == rows


def test_viggos_table_with_templates_equals_its_alpaca_form(shared):
    folder = shared / "data/viggo"
    instruction = json.loads((folder / "val.jsonl").read_text().partition("\n")[0])["instruction"]
    assert read(folder / "valid.csv", prompt=instruction + r"\n{ref}", response="{mr}") == read(folder / "val.jsonl")


def test_every_older_function_call_is_kept(shared):
    path = shared / "data/formats/stock-train-hallucination.jsonl"
    given = [
        turn["function_call"]
        for line in path.open()
        for turn in json.loads(line)["messages"]
        if "function_call" in turn
    ]
    kept = [call["function"] for row in read(path) for turn in row["messages"] for call in turn.get("tool_calls", [])]
    assert given
    assert kept == given
