"""`data=pairs`: what a file says is what the model reads, and what it is taught."""

import csv
import io
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import Plan, Refused
from instep.data.pairs import chats, examples, pairs
from instep.data.pairs.rows import read
from instep.loading import context, identity, splitting, spreadsheets
from tests import language
from tests.language import END, template, turn

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("language")]

ASK, ANSWER = turn("user", "Peru?"), turn("assistant", "Lima")
ATLAS = {"type": "function", "function": {"name": "atlas"}}
# As Qwen3's: only the last answer keeps its reasoning, and it always has a place for one.
REWRITING = template(
    "{% set answer = m.content.split('</think>')[-1] %}{% if m.role == 'assistant' and loop.last %}"
    "{{ m.content if '</think>' in m.content else '<think></think>' + answer }}"
    "{% else %}{{ answer }}{% endif %}"
)


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def data_of(rows, chat_template=None, pieces=False, **options):
    """`rows` may be a path."""
    tokenizer = language.make_tokenizer("tokenizer", chat_template, pieces)
    if isinstance(rows, list):
        language.write_lines("rows.jsonl", rows)
    root = "rows.jsonl" if isinstance(rows, list) else rows
    return pairs(root, "tokenizer", **{"val_fraction": 0} | options), tokenizer


def texts_in(split, tokenizer):
    """For each sample: all of its text, and the text that counts in the loss."""
    samples, decode = map(split.sample, range(split.size)), tokenizer.decode
    return [(decode(s["input_ids"]), decode(s["labels"][s["labels"] != -100])) for s in samples]


def texts_of(rows, *arguments, **options):
    data, tokenizer = data_of(rows, *arguments, **options)
    return texts_in(data.splits["train"], tokenizer)


def as_chat(*turns):
    return "".join(f"<|turn|>{role}\n{text}<|over|>\n" for role, text in turns).rstrip()


# ---- Files


def test_every_kind_of_file_gives_the_same_rows():
    import pyarrow.parquet

    rows = [*language.rows(3), {"prompt": 'a, "b";\nc', "completion": "=1+1 é"}]
    language.write_lines("a.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    with Path("a.CSV").open("w", encoding="utf-8-sig", newline="") as file:
        table = [
            ["My rows"],
            [],
            ["id", "Prompt ", "COMPLETION"],
            [],
            *([7, *r.values()] for r in rows),
        ]
        csv.writer(file, delimiter=";").writerows(table)
    Path("a.json").write_text(json.dumps(rows, indent=2))
    for name in ("a.jsonl", "a.json", "a.parquet", "a.CSV"):
        assert [{"prompt": r.prompt, "completion": r.completion} for r in read(Path(name))] == rows


def test_a_space_after_each_separator_is_no_text():
    Path("a.csv").write_text('prompt, completion\na, b\nc, " d, e"\n')
    assert [row.completion for row in read(Path("a.csv"))] == ["b", " d, e"]


GOOD = json.dumps(language.rows(1)[0])


def chat(*turns):
    return json.dumps({"messages": turns})


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("a.jsonl", f"{GOOD}\n\n{GOOD[:-3]}\n", "line 3 is no JSON object"),
        ("a.jsonl", '{"question": "a", "answer": "b"}', "line 1 has the columns question, answer"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a", "completion": null}}', "line 2: completion must be"),
        ("a.jsonl", '{"messages": [{"by": "human"}]}', "line 1: messages must be a list"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "no answer by the"),
        ("a.csv", "input;output\na;b\n", "has the columns input, output"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,\n', "line 4 has an empty completion"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3 opens a quote"),
        ("a.csv", "prompt,completion\na, b,c\n", "line 2 has more cells"),
        ("a.json", f"[\n{GOOD},\n\n{GOOD[:-3]}\n]", "row 2 at line 4 is no JSON object"),
        ("a.json", f"[{GOOD}]\n[{GOOD}]", "goes on after its list"),
        ("a.jsonl", GOOD[:-1] + ', "hint": "a"}', r"column hint.*data.ignore=\[hint\]"),
        ("a.jsonl", '{"prompt": "1+1", "completion": "2", "why": "1+1 is 2"}', "the column why"),
        ("a.jsonl", chat(ASK, turn("assistant", "", tool_calls=[{"args": 1}])), "call has args"),
        ("a.jsonl", chat(ASK, turn("assistant", "a", weight=0.5)), "must be 0 or 1"),
        ("a.jsonl", chat(ASK, turn("assistant", "a", weight=0)), "no answer by the"),
        ("a.jsonl", chat(ASK, turn("assistant", None), ASK, ANSWER), "has an empty answer"),
        ("a.jsonl", chat(turn("user", [{"type": "image"}]), ANSWER), "part of the type image"),
        ("a.jsonl", chat(turn("bot", "a"), ANSWER), "the role 'bot'"),
        ("a.jsonl", chat(turn("user", "\ud83d"), ANSWER), "half of an emoji"),
        ("a.parquet", "no Parquet", "cannot be read as Parquet"),
    ],
)
def test_a_bad_row_is_named(name, text, named):
    Path(name).write_text(text)
    with pytest.raises(Refused, match=named):
        list(read(Path(name)))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_huge_row_is_refused_with_its_place(name, monkeypatch):
    import pandas

    monkeypatch.setattr(spreadsheets, "LARGEST_ROW", 1000)
    table = pandas.DataFrame([*language.rows(2), {"prompt": "a\n" * 1000, "completion": "b"}])
    table.to_json("a.jsonl", orient="records", lines=True)
    table.to_json("a.json", orient="records")
    table.to_csv("a.csv", index=False)
    table.to_parquet("a.parquet")
    place = "line 4" if name == "a.csv" else "(line|row) 3"
    with pytest.raises(Refused, match=f"{place}.* has over 1,000 characters"):
        list(read(Path(name)))


@pytest.mark.parametrize("start", ["", "["])
def test_a_deeply_nested_row_is_refused_with_its_line(start):
    deep = '{"messages": ' + "[" * 100_000 + "]" * 100_000 + "}"
    Path("a.json").write_text(f"{start}{GOOD}{',' * len(start)}\n{deep}")
    with pytest.raises(Refused, match="line 2 is nested too deeply"):
        list(read(Path("a.json")))


def test_every_file_in_a_folder_is_used_or_refused():
    Path("sets/test").mkdir(parents=True)
    sizes = {"train": 3, "Train_2": 2, "eval": 4, "test/part-0": 1, "extra": 5, ".hidden": 9}
    for name, size in sizes.items():
        language.write_lines(f"sets/{name}.jsonl", language.rows(size))
    with pytest.raises(Refused, match=r"data.ignore=\[extra.jsonl\]"):
        data_of("sets")
    Path("sets/raw").mkdir()
    for name in ("val_2.jsonl.gz", "raw/train.csv"):
        Path("sets", name).touch()
        with pytest.raises(Refused, match=f"{name} would not be read"):
            data_of("sets", ignore=["extra.*", "val_2*"][: 1 + ("raw" in name)])
    splits = data_of("sets", ignore=["extra.*", "*.gz", "raw/*"])[0].splits
    assert {name: split.size for name, split in splits.items()} == {"train": 5, "val": 4, "test": 1}
    assert splits["val"].paths[:2] == ["eval.jsonl, line 1", "eval.jsonl, line 2"]


# ---- Layouts

BRIEF = turn("system", "Be brief.")
LAYOUTS = [
    {"messages": [BRIEF, turn("user", "Capital of\n\nPeru?"), ANSWER, ASK], "prompt_id": 7},
    {"system": "Be brief.", "instruction": "Capital of", "input": "Peru?", "output": "Lima"},
    {"System": "Be brief.", "instruction": "Capital of", "context": "Peru?", "response": "Lima"}
    | {"text": "Be brief. ### Capital of ### Peru? ### Lima", "category": "places"},
    {"system": "Be brief.", "prompt": "Capital of\n\nPeru?", "completion": "Lima", "input": ""},
    {"prompt": [BRIEF, turn("user", "Capital of\n\nPeru?")], "completion": [ANSWER]},
    {
        "system": "Be brief.",
        "conversations": [
            {"from": "human", "value": "Capital of\n\nPeru?"},
            {"from": "gpt", "value": "Lima", "weight": None},
        ],
    },
    {
        "messages": [
            BRIEF,
            turn("User", [{"type": "text", "text": "Capital of\n\n"}, "Peru?"]),
            turn("assistant", [{"type": "text", "text": "Lima"}], tool_calls=[]),
        ]
    },
]


def test_every_layout_gives_the_same_chat():
    whole = as_chat(("system", "Be brief."), ("user", "Capital of\n\nPeru?"), ("assistant", "Lima"))
    assert texts_of(LAYOUTS) == [(whole, "Lima<|over|>")] * len(LAYOUTS)


def test_one_pair_with_a_system_turn_makes_chats_of_all():
    pair = {"prompt": "Peru?", "completion": "Lima"}
    assert (
        texts_of([pair, pair | {"system": "Hm."}])[0] == texts_of([{"messages": [ASK, ANSWER]}])[0]
    )


def test_without_a_template_a_chat_gets_the_plain_one(once):
    language.write_lines(
        "a.jsonl", [{"messages": [BRIEF, ASK, ANSWER, turn("user", "Lima"), ANSWER]}]
    )
    from transformers import AutoTokenizer

    model = language.tiny_model(once)
    split = pairs("a.jsonl", str(model), val_fraction=0).splits["train"]
    ((whole, taught),) = texts_in(split, AutoTokenizer.from_pretrained(model))
    assert whole.startswith("System: Be brief.\nUser: Peru?") and taught == f" Lima{END}" * 2


def test_a_turn_of_weight_zero_is_read_and_not_taught():
    ((whole, taught),) = texts_of(
        [{"messages": [ASK, turn("assistant", "Oslo", weight=0), ASK, ANSWER]}]
    )
    assert "Oslo" in whole and taught == "Lima<|over|>"


def test_tools_and_their_calls_are_the_same_in_every_kind_of_file():
    import pyarrow.json
    import pyarrow.parquet

    def row(*calls):
        turns = [ASK, turn("assistant", None, tool_calls=list(calls)), turn("tool", "7"), ANSWER]
        return {"messages": turns, "tools": [ATLAS]}

    rows = [row(call("atlas", land="Peru")), row(call("clock", zone=5))]
    expected = texts_of(rows)
    assert expected[0][0].startswith(f"<|turn|>tools {json.dumps([ATLAS])}")
    assert expected[1][1] == '[clock {"zone": 5}]<|over|>Lima<|over|>'
    as_lines = io.BytesIO("\n".join(map(json.dumps, rows)).encode())  # keeps the keys' order
    pyarrow.parquet.write_table(pyarrow.json.read_json(as_lines), "rows.parquet")
    assert texts_of("rows.parquet") == expected

    of_openai = row({"id": "1", "function": {"name": "clock", "arguments": '{"zone": 5}'}})
    of_llama = row({"name": "clock", "parameters": {"zone": 5}})
    older = row()
    older["messages"][1] = turn("assistant", None, function_call=call("clock", zone=5)["function"])
    assert texts_of([of_llama, older]) == [expected[1]] * 2
    said = ["Peru?", json.dumps(call("clock", zone=5)["function"]), "7", "Lima"]
    turns = zip(["human", "function_call", "observation", "gpt"], said, strict=True)
    of_sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    assert texts_of([of_openai, of_sharegpt | {"tools": json.dumps([ATLAS])}]) == [expected[1]] * 2


CALLING = [ASK, turn("assistant", "", tool_calls=[call("atlas", land="Peru"), call("clock")])]


@pytest.mark.parametrize(
    ("row", "chat_template", "named"),
    [
        ({"messages": CALLING}, template("{{ m.content }}"), "the tool_calls of"),
        (
            {"messages": CALLING},
            template().replace("or []", "or [] if 'atl' in call.function.name"),
            "tool_calls",
        ),
        ({"messages": CALLING}, template().replace("| tojson }}]", "| length }}]"), "arguments"),
        ({"messages": [ASK, ANSWER], "tools": [ATLAS]}, template(head=""), "the column tools"),
        (
            {"messages": [BRIEF, ASK, ANSWER]},
            template().replace("in messages", "in messages if m.role != 'system'"),
            "by the system",
        ),
        ({"messages": [ASK, ANSWER | {"reasoning_content": "Hm."}]}, None, "reasoning_content"),
        ({"messages": [ASK, ANSWER | {"train": False}]}, None, "the train of"),
        (
            {"messages": [ASK, turn("assistant", "<think>Hm.</think>Lima")]},
            template("{{ m.content.split('</think>')[-1] }}"),
            "the reasoning",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused_by_name(row, chat_template, named):
    with pytest.raises(Refused, match=f"line 1: .* leaves out .*{named}"):
        texts_of([row], chat_template)


def test_a_column_or_a_key_can_be_ignored():
    row = {"messages": [ASK | {"name": "Ana"}, ANSWER], "score": 0.5}
    assert texts_of([row], ignore=["messages.name", "score"]) == texts_of(
        [{"messages": [ASK, ANSWER]}]
    )


# ---- Tokens


def test_where_a_template_rewrites_turns_each_answer_follows_what_the_model_will_get():
    first, second = "<think>Hm.</think>Lima", "Tokyo"
    row = [ASK, turn("assistant", first), turn("user", "Japan?"), turn("assistant", second)]
    later = ("assistant", "Lima"), ("user", "Japan?"), ("assistant", "<think></think>Tokyo")
    assert texts_of([{"messages": row}], REWRITING) == [
        (as_chat(("user", "Peru?"), ("assistant", first)), f"{first}<|over|>"),
        (as_chat(("user", "Peru?"), *later), "<think></think>Tokyo<|over|>"),
    ]


@pytest.mark.parametrize("chat_template", [template(), template("{{ loop.index }}{{ m.content }}")])
def test_the_answers_of_a_long_chat_are_found(chat_template):
    turns = [turn(("user", "assistant")[n % 2], f"Lima {n % 3}") for n in range(12)]
    ((_, taught),) = texts_of([{"messages": turns}], chat_template)
    number = (lambda n: n + 1) if "index" in chat_template else (lambda n: "")
    assert taught == "".join(f"{number(n)}Lima {n % 3}<|over|>" for n in range(1, 12, 2))


def test_the_work_on_a_chat_grows_linearly_with_its_turns(monkeypatch):
    rendered, text = [], chats.Chat.text

    def counting(self, turns, *arguments, **options):
        rendered.append(len(turns))
        return text(self, turns, *arguments, **options)

    monkeypatch.setattr(chats.Chat, "text", counting)
    ((_, taught),) = texts_of([{"messages": [ASK, ANSWER] * 200}], max_length=9999)
    assert taught == "Lima<|over|>" * 200 and sum(rendered) < 8 * 400


def test_an_answer_gets_an_end_if_the_template_gives_it_none():
    ((_, taught),) = texts_of([{"messages": [ASK, ANSWER]}], template().replace("<|over|>", ""))
    assert taught == f"Lima{END}"


def test_a_template_gets_the_same_date_on_every_day():
    dated = template(head="{{ strftime_now('%Y') }}")
    assert texts_of(language.chats(1), dated)[0][0].startswith("2024<|turn|>")


@pytest.mark.parametrize("pieces", [False, True])
@pytest.mark.parametrize(("prompt", "answer"), [("12+30=", "42"), ("Peru: ", "Lima"), ("", "Lima")])
def test_the_tokens_are_those_of_the_whole_text(pieces, prompt, answer):
    data, tokenizer = data_of([{"prompt": prompt, "completion": answer}], pieces=pieces)
    sample, whole = data.splits["train"].sample(0), [*tokenizer(prompt + answer).input_ids, 0]
    assert sample["input_ids"].tolist()[-len(whole) :] == whole and sample["labels"][0] == -100
    assert texts_in(data.splits["train"], tokenizer)[0][1].strip() == answer + END


def test_long_rows_are_refused_dropped_or_cut(capsys):
    rows = language.rows(4)
    rows[1]["completion"] *= 30
    rows[3]["prompt"] *= 30
    whole, tokenizer = texts_of(rows), language.make_tokenizer("tokenizer")
    needed = max(len(tokenizer.encode(text)) for text, _ in whole)
    with pytest.raises(Refused, match=rf"(?s)line 2.*line 4.*data.max_length={needed},"):
        texts_of(rows, max_length=30)
    assert texts_of(rows, max_length=needed) == whole
    assert texts_of(rows, max_length=30, too_long="drop") == whole[::2]
    cut = texts_of(rows, max_length=30, too_long="cut")
    assert cut[::2] == whole[::2] and len(cut) == 3
    assert tokenizer.encode(cut[1][0]) == tokenizer.encode(whole[1][0])[:30]
    assert capsys.readouterr().err.count("rows.jsonl, line 4") == 2


def test_rows_become_tokens_once_and_again_after_any_change(monkeypatch):
    made, encode_all = [], examples._encode_all
    monkeypatch.setattr(examples, "_encode_all", lambda *a: made.append(1) or encode_all(*a))
    first = texts_of(language.chats(3))
    assert texts_of("rows.jsonl") == first and len(made) == 1
    assert texts_of("rows.jsonl", template("={{ m.content }}")) != first
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("Tokyo", "Kyoto"))
    assert "Kyoto" in str(texts_of("rows.jsonl")) and len(made) == 3


# ---- The cut, and the record


@given(st.lists(st.integers(0, 12), min_size=1, max_size=60), st.floats(0.01, 0.9))
def test_a_cut_keeps_each_group_on_one_side(groups, fraction):
    groups = np.array(groups)
    kept, held = splitting.cut_groups(groups, fraction)
    assert sorted([*kept, *held]) == list(range(len(groups))) and len(kept)
    assert not set(groups[kept]) & set(groups[held])
    assert bool(len(held)) == (len(set(groups)) > 1)
    assert len(held) <= max(round(fraction * len(groups)), min(Counter(groups).values()))
    # Rows that never repeat are cut as any other data is.
    usual = splitting.cut(np.zeros(len(groups)), fraction)[1]
    assert splitting.cut_groups(np.arange(len(groups)), fraction)[1].tolist() == usual.tolist()


def sums(count):
    return [{"prompt": f"{n}+{n % 7}=", "completion": str(n + n % 7)} for n in range(count)]


def test_rows_with_one_prompt_stay_on_one_side_and_so_do_chats_that_go_on():
    rows, greeting = [], [turn("user", "Hi"), turn("assistant", "Hello")]
    for row in sums(50):
        short = [*greeting, turn("user", row["prompt"]), turn("assistant", row["completion"])]
        other = [*short[:-1], turn("assistant", "0"), turn("user", "Sure?"), ANSWER]
        rows += [
            {"messages": turns} for turns in (other, other[:-1] + other[1:2], [*short, ASK, ANSWER])
        ]
    random.Random(0).shuffle(rows)
    data, tokenizer = data_of(rows, val_fraction=0.1, test_fraction=0.2)
    asked = {
        name: {whole.split("<|over|>")[2] for whole, _ in texts_in(split, tokenizer)}
        for name, split in data.splits.items()
    }
    assert {name: len(each) for name, each in asked.items()} == {"train": 36, "val": 4, "test": 10}
    with pytest.raises(Refused, match="the same prompt"):
        data_of([{"prompt": "A joke:", "completion": str(n)} for n in range(9)], val_fraction=0.2)


def test_the_record_knows_every_row():
    comparing = pytest.importorskip("instep.extras.changed_data.comparing")
    rows = sums(1500)
    data, tokenizer = data_of(rows, val_fraction=0.1)
    record, own = identity.record(data), texts_in(data.splits["val"], tokenizer)

    def today(rows):
        data = data_of(rows, val_fraction=0.1, trained_on={})[0]
        return data, comparing.compare(record, data)

    data, matches = today([{"prompt": "new", "completion": "row"}, *rows[::-1]])
    assert matches[0].added == 1 and not matches[0].is_altered
    assert texts_in(identity.own_splits(record, data, matches, True)["val"], tokenizer) == own

    (match,) = today([*rows[:1234], rows[1234] | {"completion": "0"}, *rows[1235:]])[1]
    assert match.is_altered and match.mended == ["rows.jsonl, line 1235"]

    data, matches = today([row | {"completion": "0"} for row in sums(1520)[1400:]])
    overlap = comparing.overlap_of(record, data, "all", matches, in_place=False)
    in_val = {whole.partition("=")[0] + "=" for whole, _ in own}
    trained = [n for n, row in enumerate(rows[1400:]) if row["prompt"] not in in_val]
    assert overlap.positions == trained and overlap.is_complete


def test_a_trained_chat_is_known_again_when_it_is_cut_or_carried_on():
    comparing = pytest.importorskip("instep.extras.changed_data.comparing")

    def chats_of(exchanges):
        asked = (turn("user", row["prompt"]) for row in sums(exchanges + 5))
        return [{"messages": [ask, ANSWER, *[ASK, ANSWER] * exchanges]} for ask in asked]

    record = identity.record(data_of(chats_of(1))[0])
    for exchanges, trained in ((0, 5), (2, 6)):
        data = data_of(chats_of(exchanges), trained_on={})[0]
        overlap = comparing.overlap_of(record, data, "all", comparing.compare(record, data), False)
        assert overlap.positions == list(range(trained))


def test_a_val_file_that_shares_a_prompt_with_the_training_file_is_noticed():
    Path("sets").mkdir()
    for name, rows in {"train": sums(900), "val": sums(990)[899:], "test": sums(990)[900:]}.items():
        language.write_lines(f"sets/{name}.jsonl", rows)
    assert identity.shared_with_training(identity.record(data_of("sets")[0])) == ["val"]


def test_a_run_of_an_earlier_release_gets_its_data_as_it_was_then():
    Path("sets").mkdir()
    long = {"prompt": "Peru? " * 99, "completion": "Lima"}
    language.write_lines("sets/train.jsonl", [sums(13)[12] | {"system": "Add."}, long])
    language.write_lines("sets/eval.jsonl", sums(3))
    with context.entered(context.Context(Plan(0, 1, 1), stored={"info": {}})):
        data, tokenizer = data_of("sets", pieces=True, max_length=50)
    assert texts_in(data.splits["train"], tokenizer) == [(f"<s> 12+5= 17{END}", f"17{END}")]
    assert (
        list(data.splits) == ["train"] and identity.record(data)["sources"][0]["kind"] == "dataset"
    )
