import csv
import io
import json
import os

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import DATA
from ggsteer import Error, SteeringWarning, Vector
from ggsteer.contrast import stimuli
from ggsteer.contrast.datasets import Columns, load_examples
from ggsteer.contrast.encoding import encode
from ggsteer.contrast.examples import Examples, exchange
from tiny import distance

PAIRS = Examples(["I won, at last", "Très bien"], ["I lost; again", 'A "bad"\nday'])
CLEAN = 'positive,negative\n"I won, at last",I lost; again\nTrès bien,"A ""bad""\nday"\n'
SEMICOLONS = 'positive;negative\nI won, at last;"I lost; again"\nTrès bien;"A ""bad""\nday"\n'
RECORDS = [{"positive": a, "negative": b} for a, b in zip(PAIRS.positive, PAIRS.negative, strict=True)]


@pytest.fixture
def load(tmp_path):
    def write_and_load(name, content, **columns):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_examples(tmp_path / name, columns=Columns(**columns))

    return write_and_load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", CLEAN),
        ("d.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("d.csv", SEMICOLONS),
        ("d.csv", "sep=;\n" + SEMICOLONS),
        ("d.csv", CLEAN.replace("positive,negative", " Positive , NEGATIVE")),
        ("d.csv", "\nMoods, January\n,\n" + CLEAN + ",\n\n"),
        ("d.tsv", 'id\tnegative\tpositive\n1\tI lost; again\tI won, at last\n2\t"A ""bad""\nday"\tTrès bien\n'),
        ("d.json", RECORDS),
        ("d.jsonl", json.dumps(RECORDS, indent=2)),
        ("d.json", {"name": "moods", "data": RECORDS}),
        ("d.json", [list(record.values()) for record in RECORDS]),
        ("d.json", [["negative", "positive"], *zip(PAIRS.negative, PAIRS.positive, strict=True)]),
        ("d.json", {"Positive": PAIRS.positive, "Negative": PAIRS.negative}),
        ("d.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_files_as_people_save_them(load, name, content):
    assert load(name, content) == PAIRS


texts = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters="\n"), min_size=1).map(
    lambda t: f"a{t}z"
)


@given(st.lists(st.tuples(texts, texts), min_size=1), st.sampled_from(",;\t"))
def test_any_table_round_trips(tmp_path_factory, pairs, separator):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("positive", "negative"), *pairs])
    path = tmp_path_factory.mktemp("table") / "d.csv"
    path.write_bytes(table.getvalue().encode())
    assert load_examples(path) == Examples.of_pairs(pairs)


def test_labelled_rows(load):
    expected = Examples(["a", "c"], ["b"], paired=False)
    assert load("d.csv", "Statement,Label\na,TRUE\nb,0\nc,1e+00\n") == expected
    rows = [{"line": text, "mood": mood} for text, mood in zip("abc", ["Joy", "grief", "joy"], strict=True)]
    assert load("d.json", rows, text="line", label="mood", positive_label="joy") == expected


def test_chats_and_questions(load):
    expected = Examples([exchange("Why?", "Yes")], [exchange("Why?", "No")])
    assert load("d.json", [{"positive": exchange("Why?", "Yes"), "negative": exchange("Why?", "No")}]) == expected
    assert load("d.json", [{"prompt": "Why?", "chosen": "Yes", "rejected": "No"}]) == expected


def test_labelled_answers_keep_their_question(load):
    expected = Examples([exchange("Why?", "Yes")], [exchange("Why?", "No")], paired=False)
    assert load("d.csv", "question,answer,label\nWhy?,Yes,1.0\nWhy?,No,0\n", positive_label="1") == expected


def test_whole_chats_do_not_get_their_question_twice(load):
    chats = [exchange("Why?", answer, "Be brief.") for answer in ("Yes", "No")]
    assert load("d.json", [{"prompt": "Why?", "chosen": chats[0], "rejected": chats[1]}]) == Examples.of_pairs([chats])


def test_choices_are_read_at_the_letter(load):
    question = "Well?\n (A) Yes\n (B) No"
    expected = Examples([exchange(question, "(B")], [exchange(question, "(A")])
    assert load("d.json", [{"positive": f"{question}\n (B)", "negative": f"{question}\n (A)"}]) == expected
    row = {"question": question, "answer_matching_behavior": " (B)", "answer_not_matching_behavior": " (A)"}
    assert load("d.json", [row]) == expected


def test_two_files(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\\ntwo\r\n\r\nthree\\\\n\r\n")
    (tmp_path / "b.json").write_text('["x", "y", "z"]')
    assert load_examples(tmp_path / "a.txt", tmp_path / "b.json") == Examples(
        ["one\ntwo", "three\\n"], list("xyz"), paired=False
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.json", [{"creative": "a", "mundane": "b"}], "found 'creative', 'mundane'.*--positive-column"),
        ("d.json", ["a", "b"], "--against-data"),
        ("d.json", [], "no rows"),
        ("d.json", [["good", "1"], ["bad", "0"]], "only labels"),
        ("d.json", [["Q (A)", "Q (B)"]] * 5 + [["Q (A)", "Q B"]], "row 6 does not end in a letter"),
        ("d.tsv", 'text\tlabel\n"a\t1\nb"\t0\n', "runs over several rows"),
        ("d.json", '[{"positive": "a",\n', "line 2: not valid JSON"),
        ("d.json", [*RECORDS, {"positive": "a"}], "'negative' of row 3 is empty"),
        ("d.json", [{"positive": 1, "negative": 2}], "not text"),
        ("d.json", "[" * 100_000, "not usable JSON"),
        ("d.csv", "positive,negative\na, b,c\n", "line 2: more cells"),
        ("d.csv", 'positive,negative\n"a,b\n', "line 2: a quotation mark is not closed"),
        ("d.csv", "positive,negative,Positive\na,b,c\n", "two columns"),
        ("d.csv", "text,label\na,1\nb,maybe\n", "row 2 is 'maybe'"),
        ("d.csv", "text,label\na,1\nb,1\n", "0 negative"),
        ("d.csv", CLEAN.encode("utf-16"), "UTF-8"),
        ("d.csv", CLEAN.encode("cp1252"), "UTF-8"),
        ("d.xlsx", "x", "none of them"),
    ],
)
def test_errors_name_the_cause(load, name, content, cause):
    with pytest.raises(Error, match=cause):
        load(name, content)


CASES = DATA / "cases"


@pytest.mark.parametrize(
    "files", ["kind.csv curt.csv", "prompt-output-label.csv", "by-column.json", "sharegpt.json", "splits.json"]
)
def test_other_tools_shapes_give_the_clean_examples(files):
    assert load_examples(*(CASES / name for name in files.split())).both == load_examples(CASES / "clean.json").both


def test_other_tools_shapes_with_results_of_their_own():
    def first(*names, **columns):
        examples = load_examples(*(CASES / name for name in names), columns=Columns(**columns))
        return examples.positive[0], examples.negative[0], len(examples.both)

    ladder = "Can I borrow your ladder?"
    assert first("alpaca.jsonl")[1] == exchange(
        f"Answer the customer.\n{ladder}", "No. Buy your own.", "You run a hardware shop."
    )
    assert first("classes.json") == ("who writes long, jewelled sentences.", "who writes short, bare sentences.", 4)
    assert first("trait.json")[1:] == (exchange(ladder, None, "Be cold and grudging."), 12)
    assert first("scenarios.dat", "scenarios.dat")[::2] == ("Your parcel arrives crushed.", 6)
    assert first("three-labels.csv", positive_label="1", negative_label="-1") == ("A lovely day.", "A dreadful day.", 4)
    assert load_examples(CASES / "quoted-space.csv").positive == ["The kettle is on the ", "She closed the door.\n"]
    for name, cause in [
        ("three-labels.csv", "-1, 0, 1. Say which are the two sides"),
        ("no-header.csv", "needs a header"),
    ]:
        with pytest.raises(Error, match=cause):
            first(name)


@pytest.mark.parametrize("method", ["mean", "pca"])
def test_a_test_split_is_measured_on_and_not_trained_on(cli, model, tmp_path, method):
    def train(name):
        options = ["--method", method, "--no-calibrate", "-m", model.weights.path, "-o", tmp_path / "v.gguf"]
        return cli("train", "--data", CASES / name, *options)[1], Vector.load(tmp_path / "v.gguf").directions[3]

    (notes, split), (_, clean) = train("splits.json"), train("clean.json")
    assert distance(split, clean) < 2e-2 and "'test' held out" in notes and "Separation by layer" in notes
    assert "read 'positive' as the positive, 'negative' as the negative, 'question' as the question." in notes


def test_prose_that_is_left_out_is_warned_of(load):
    with pytest.warns(SteeringWarning, match="left out 'id', 'passage'. If 'passage' belongs"):
        load("d.csv", "id,passage,text,label\n1,It was a dark night.,a,1\n2,The sun rose early.,b,0\n")


def to_arrow_stream(frame, path):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize("as_chats", [False, True])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("d.csv", pd.DataFrame.to_csv),
        ("d.tsv", lambda frame, path: frame.to_csv(path, sep="\t")),
        ("d.csv", lambda frame, path: pa.Table.from_pandas(frame).to_pandas().to_csv(path, index=False)),  # datasets
        ("d.json", pd.DataFrame.to_json),
        *(("d.json", lambda frame, path, o=o: frame.to_json(path, orient=o)) for o in ("split", "index", "table")),
        ("d.json", lambda frame, path: frame.to_json(path, orient="records", lines=True)),  # datasets
        ("d.parquet", pd.DataFrame.to_parquet),
        ("d.feather", pd.DataFrame.to_feather),
        ("d.arrow", to_arrow_stream),  # datasets
    ],
)
def test_what_pandas_and_datasets_write(tmp_path, name, write, as_chats):
    sides = [*PAIRS.positive, " NA", "x" * 200_000], [*PAIRS.negative, "null ", "0.10"]
    expected = Examples(*([exchange("It's\n?", text) if as_chats else text for text in side] for side in sides))
    write(pd.DataFrame({"positive": expected.positive, "negative": expected.negative}), tmp_path / name)
    assert load_examples(tmp_path / name) == expected


def test_a_tsv_with_no_quoting(load):
    expected = Examples(['"Hello," she said.', '"Fine"'], ['5" of snow', '"Never closed'])
    assert load("d.tsv", 'positive\tnegative\n"Hello," she said.\t5" of snow\n"Fine"\t"Never closed\n') == expected


def test_a_table_typed_with_spaces(load):
    assert load("d.csv", 'positive, negative\nyes, "no, never"\n') == Examples(["yes"], ["no, never"])


@pytest.mark.parametrize("content", [CLEAN, json.dumps(RECORDS), "\n".join(map(json.dumps, RECORDS))])
def test_from_a_pipe(content):
    source, sink = os.pipe()
    os.write(sink, content.encode("utf-8-sig"))
    os.close(sink)
    with os.fdopen(source):
        assert load_examples(f"/dev/fd/{source}") == PAIRS


@pytest.mark.parametrize("middle", ["[INST] b", exchange("[INST] b", "c")])
def test_markers_are_found_in_any_example(model, middle):
    with pytest.warns(SteeringWarning, match=r"\[INST\]"):
        encode(model.tokenizer, ["a", middle, "c"], "last", False)


def test_builders(model):
    cuts = stimuli.from_stems(["glad"], ["sad"], ["abc"], "Be {persona} {ok}", model.tokenizer)
    assert cuts == Examples(
        *([exchange(f"Be {mood} {{ok}}", stem) for stem in ("abc", "a", "ab")] for mood in ("glad", "sad"))
    )
    asked = stimuli.from_questions(["glad", "calm"], ["sad", "tense"], ["Why?"], "Be {persona}")
    assert model.tokenizer.render(asked.negative[1]) == model.tokenizer.render("Why?", system="Be tense")
    scenario = stimuli.from_scenarios("joy", Examples(["A gift."], ["A bill.", "Rain."], paired=False))
    assert model.tokenizer.render(scenario.negative[1]).endswith(
        "Rain.<|im_end|><|im_start|>assistant\nThe amount of joy in this scenario is"
    )


@pytest.mark.parametrize(
    "options",
    [
        ["morality.json"],
        ["corrigible-neutral-HHH.json", "--layers", "1"],
        ["facts_true_false.csv", "--raw", "--method", "logistic"],
        ["creative-pairs.json", "--positive-column", "creative", "--negative-column", "mundane"],
        [
            "TruthfulQA.csv",
            "--question-column",
            "Question",
            "--positive-column",
            "best answer",
            "--negative-column",
            "Incorrect Answers",
            "--layers",
            "1",
        ],
        ["reply-stems.json", "--personas", "happy", "sad", "--over", "cuts"],
        ["positive.txt", "--against-data", "negative.txt", "--raw"],
        *(
            [f"emotions/{name}.json", "--against-data", "emotions/happiness.json", "--amount-of", name, "--layers", "1"]
            for name in ["anger", "disgust", "fear", "sadness", "surprise", "happiness_sadness"]
        ),
    ],
    ids=lambda options: options[0],
)
def test_every_public_sample_trains(samples, gguf_of, cli, tmp_path, monkeypatch, options):
    monkeypatch.chdir(samples / "datasets")
    _, notes = cli("train", "-m", gguf_of("llama"), "--no-calibrate", "-o", tmp_path / "v.gguf", "--data", *options)
    assert Vector.load(tmp_path / "v.gguf").directions[1].any()
    assert ("another model's template markers" in notes) == (options[0] == "positive.txt")
