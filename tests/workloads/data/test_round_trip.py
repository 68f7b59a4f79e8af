"""Conversations written in each format and container read back the same."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workloads.data.rows import assistant, call, chat, read, save, system, user

AWKWARD = ["007", "1e5", "NA", "null", '"', "a,b;c\td|e", "{x}", "[1]", "\\n", "x\n\ny", "a\u2028b\x85c", " é😀 "]
# A table's line endings are read as line feeds, and a byte-order mark is no text.
texts = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")).filter(
    str.strip
)


@st.composite
def dialogues(draw, turns=3, systems=True):
    opening = [system(draw(texts))] if systems and draw(st.booleans()) else []
    pairs = draw(st.lists(st.tuples(texts, texts), min_size=1, max_size=turns))
    return chat(*opening, *(turn for asked, answer in pairs for turn in (user(asked), assistant(answer))))


@st.composite
def with_tools(draw):
    *before, last = draw(dialogues())["messages"]
    calling = assistant(None, reasoning_content=draw(texts), tool_calls=[call("find", query=draw(texts))])
    result = {"role": "tool", "content": draw(texts), "tool_call_id": "call00001"}
    tools = [{"type": "function", "function": {"name": "find", "description": draw(texts)}}]
    return chat(*before, calling, result, last, tools=tools)


@st.composite
def preferences(draw, turns=3, systems=True):
    *prompt, last = draw(dialogues(turns, systems))["messages"]
    return chat(*prompt, chosen=[last], rejected=[assistant(draw(texts))])


def alpaca(row):
    contents = [turn["content"] for turn in row["messages"]]
    opening = contents.pop(0) if len(contents) % 2 else ""
    *history, (instruction, output) = map(list, zip(contents[::2], contents[1::2], strict=True))
    return {"system": opening, "history": history, "instruction": instruction, "input": "", "output": output}


def sharegpt(row):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in row["messages"]]}


def in_parts(row):
    return chat(*(turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in row["messages"]))


def older_functions(row):
    *before, calling, result, last = row["messages"]
    calling = assistant(
        None, reasoning=calling["reasoning_content"], function_call=calling["tool_calls"][0]["function"]
    )
    result = {"role": "function", "content": result["content"]}
    return chat(*before, calling, result, last, functions=[row["tools"][0]["function"]])


def two_columns(first, second):
    return lambda row: {first: row["messages"][0]["content"], second: row["messages"][1]["content"]}


def pair_of_texts(row):
    return {
        name: row[part][0]["content"] for name, part in [("prompt", "messages"), ("chosen",) * 2, ("rejected",) * 2]
    }


def implicit_pair(row):
    return {side: row["messages"] + row[side] for side in ("chosen", "rejected")}


def openai_pair(row):
    return {"input": chat(*row["messages"]), "preferred_output": row["chosen"], "non_preferred_output": row["rejected"]}


FORMATS = {
    "alpaca": (dialogues(), alpaca),
    "sharegpt": (dialogues(), sharegpt),
    "messages": (dialogues(), dict),
    "parts": (dialogues(), in_parts),
    "tools": (with_tools(), dict),
    "functions": (with_tools(), older_functions),
    "completion": (dialogues(1, systems=False), two_columns("prompt", "completion")),
    "completion-turns": (dialogues(), lambda row: {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}),
    "templates": (dialogues(1, systems=False), two_columns("question", "answer")),
    "pair": (preferences(), dict),
    "pair-of-texts": (preferences(1, systems=False), pair_of_texts),
    "implicit-pair": (preferences(), implicit_pair),
    "openai-pair": (preferences(), openai_pair),
}


def lines(rows):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def table(rows, delimiter):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(rows[0])
    writer.writerows([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
    return text.getvalue()


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


CONTAINERS = {
    "rows.jsonl": lines,
    "rows.json": lambda rows: json.dumps(rows, indent=2),
    "rows.csv": lambda rows: table(rows, ","),
    "excel.csv": lambda rows: table(rows, ";").encode("utf-16"),
    "rows.tsv": lambda rows: table(rows, "\t"),
    "rows.parquet": parquet,
    "rows.jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
}


@pytest.mark.parametrize("form", FORMATS)
@settings(max_examples=25)
@given(data=st.data())
def test_conversations_read_back_the_same_from_every_container(tmp_path_factory, form, data):
    strategy, write = FORMATS[form]
    expected = data.draw(st.lists(strategy, min_size=1, max_size=3))
    keys = {"prompt": "{question}", "response": "{answer}"} if form == "templates" else {}
    folder = tmp_path_factory.getbasetemp() / "round-trip"
    for name, pack in CONTAINERS.items():
        assert read(save(folder / name, pack([write(row) for row in expected])), **keys) == expected, name


NAMES = "messages prompt input output system history tools chosen rejected role content type text tool_calls function"
anything = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "x", "user", "assistant", "tool", "function_call", "[]", "{}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=300)
@given(data=st.data(), form=st.sampled_from(list(FORMATS)), value=anything)
def test_a_row_with_any_part_replaced_is_read_or_reported_but_never_crashes(tmp_path_factory, data, form, value):
    strategy, write = FORMATS[form]
    holder = row = json.loads(json.dumps(write(data.draw(strategy))))
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = value
    good = chat(user("q"), assistant("a"))
    path = save(tmp_path_factory.getbasetemp() / "mutated.jsonl", [good, row])
    assert read(path, skip_bad_rows=True)[0] == good
