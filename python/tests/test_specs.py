import datetime
import pickle
import subprocess
import sys

import datasets
import ftc
import pandas
import pytest


def test_keywords_mean_what_a_file_says(folder):
    (folder / "a.jsonl").write_text('{"prompt": "hello", "chosen": "ahoy", "rejected": "bye"}\n')
    (folder / "job.ron").write_text(
        """Spec(model: (source: "model"), quantize: Nf4(block: 32), objective: Dpo(loss: Hinge),
        data: (source: [(path: "a.jsonl", weight: 3.0, prompt_format: Plain)], template_arguments: {}),
        train: (warmup: Ratio(0.5), schedule: Linear), target: (device: Cpu, memory: "1GiB"),
        output: (samples: ["a \\"b\\"\\n\\\\"]))"""
    )
    spec = ftc.Spec(
        "model",
        {"source": [ftc.Source(folder / "a.jsonl", weight=3, prompt_format="Plain")], "template_arguments": {}},
        quantize=ftc.Nf4(block=32),
        objective=ftc.Dpo(loss="Hinge"),
        train={"warmup": ftc.Ratio(0.5), "schedule": "Linear"},
        target={"device": "Cpu", "memory": "1GiB"},
        output={"samples": ['a "b"\n\\']},
    )
    plans = [spec.compile(), ftc.Spec.load("job.ron").compile(), ftc.Spec.parse(str(spec)).compile()]
    assert len({plan.explain(full=True) for plan in plans}) == 1
    assert plans[0].figures().steps == 3


def test_records_train_alike_from_a_list_a_data_set_and_a_table(spec, records):
    dated = [record | {"when": datetime.date(2020, 1, 1)} for record in records]
    sources = [
        records,
        datasets.Dataset.from_list(dated),
        pandas.DataFrame(dated),
        iter(records),
        [records[:1], records[1:]],
    ]
    losses = []
    for source in sources:
        steps = []
        spec.set("data.source", source).set("train.steps", 2).compile().train(on_step=steps.append, overwrite=True)
        losses.append([step.loss for step in steps])
    assert len(losses[0]) == 2
    assert losses == [losses[0]] * len(sources)
    with pytest.raises(ftc.Error, match="give one split"):
        spec.set("data", datasets.DatasetDict(train=sources[1]))


def test_short_forms_mean_the_long_ones(spec):
    chat = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "ahoy"}]
    long = spec.set("data", [{"messages": chat}]).set("train.optimizer", ftc.AdamW(lr=0.5)).compile()
    short = spec.set("data", [chat]).set("train.optimizer", "AdamW").set("train", {"optimizer": {"lr": 0.5}}).compile()
    steps = [[], []]
    for plan, own in zip((long, short), steps):
        plan.train(on_step=own.append, overwrite=True)
    assert len(steps[0]) > 1
    assert [step.loss for step in steps[0]] == [step.loss for step in steps[1]]


def test_a_date_is_written_as_text(spec, folder):
    spec.set("data", [{"day": datetime.date(2020, 1, 31)}])
    assert any(file.read_text() == '{"day": "2020-01-31"}\n' for file in folder.glob(".ftc-records/*.jsonl"))


def test_an_error_has_its_cause_and_remedy_and_changes_nothing(spec):
    before = str(spec)
    with pytest.raises(ftc.Error) as raised:
        spec.set("train", {"epochs": 2, "epocs": 3})
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.cause, error.field) == ("unknown field `epocs`", "train.epocs")
    assert error.remedy.startswith("did you mean `epochs`?") and error.remedy in str(error)
    assert str(spec) == before
    with pytest.raises(ftc.Error) as raised:
        spec.set("data.source", [{"text": "hello"}, {"txet": "bye"}]).compile()
    assert raised.value.place.endswith(".jsonl:2")


def test_warnings_are_pythons(spec):
    with pytest.warns(ftc.JobWarning, match="truncated") as caught:
        spec.set("data.max_len", 6).compile()
    assert caught[0].filename == __file__


def test_a_notebook_gets_the_page_in_a_frame(spec):
    page = spec.set("output.samples", ['"></iframe><script>']).compile()._repr_html_()
    assert page.count("<") == 2 and "&lt;svg" in page


def test_the_command_needs_no_other_package(spec):
    spec.compile().save("job.plan")
    command = [sys.executable, "-S", "-m", "ftc"]
    subprocess.run([*command, "run", "job.plan"], check=True)
    reply = subprocess.run([*command, "generate", "job.plan", "--prompt", "bye"], capture_output=True, check=True)
    assert reply.stdout == b"fair winds\n"
    assert subprocess.run([*command, "run", "missing.ron"], check=False).returncode == 1
