import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fuzzer.model import files, source
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.torch_internals.running import operator_table
from tests.cases import call, case_of, relu_of_addmm, tensor

CASE = relu_of_addmm("float16", alpha=float("inf"))
TEXT = files.dumps(CASE)
SEEDED = settings(derandomize=True, deadline=None, max_examples=300)


def loaded(tmp_path, content):
    path = tmp_path / "case.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return files.load(path)


def edited(**fields):
    return json.dumps(json.loads(TEXT) | fields)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
        json.dumps(dict(reversed(json.loads(TEXT).items()))),
        TEXT.replace("float16", "fp16"),
        TEXT.replace("float16", "half"),
    ],
    ids=["plain", "bom", "crlf", "utf-16", "order", "fp16", "half"],
)
def test_other_spellings_load_as_the_clean_file(tmp_path, content):
    assert loaded(tmp_path, content) == CASE


def test_the_first_released_format_still_loads():
    case = files.load(Path(__file__).with_name("format_1.json"))
    assert [node.op for node in case.nodes] == ["torch.split", "operator.getitem", "Tensor.to", "torch.cat"]
    assert (case.inputs[1].base, case.later_calls[0]["x"].offset, case.autocast) == ("x", 2, "bfloat16")
    assert json.loads(files.dumps(case)) == json.loads(Path(__file__).with_name("format_1.json").read_text())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT[:-20], "truncated"),
        ("", "empty"),
        (b"\x80\x04pickle", "not a case file"),
        ('{"name": "x"}', "no 'format'"),
        (edited(format=2), "format 2 is newer"),
        (edited(extra=1), "unknown field"),
        (TEXT.replace("float16", "flaot16"), "did you mean 'float16'"),
        (edited(device="tpu"), "unknown device"),
        (edited(outputs=[["ref", "nowhere", None]]), "not defined"),
        (edited(config={"cpp.cxx": "evil"}), "could run code"),
        (edited(config={"trace.enabled": True}), "could run code"),
        (edited(config={"post_grad_custom_pre_pass": "os.system"}), "could run code"),
        (TEXT.replace("torch.relu", "torch.relu(print(1))"), "unknown operator"),
        (TEXT.replace('"alpha"', '"a=print(1),b"'), "keyword argument"),
        (TEXT.replace("[4, 8]", "[4000000, 8000000]"), "limit of 8 GiB"),
        (TEXT.replace("[4, 8]", "[-4, 8]"), "negative"),
        ("[" * 100_000, "nested deeper|truncated"),
        (edited(config={"a": json.loads("[" * 60 + "]" * 60)}), "nested deeper"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_bad_files_are_refused_with_their_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path, content)


@pytest.mark.parametrize(
    "op",
    [
        "torch.load",
        "torch.save",
        "torch.from_file",
        "aten.from_file.default",
        "os.system",
        "Tensor.numpy",
        "torch.hub.load",
        "operator.call",
        "attribute.__class__",
        "Tensor.format",
    ],
)
def test_only_tensor_operators_resolve(op):
    with pytest.raises(InputError, match="unknown operator"):
        operator_table.resolve(op)


def test_an_unknown_operator_gets_the_nearest():
    with pytest.raises(InputError, match=r"did you mean 'torch\.addmm'"):
        operator_table.resolve("torch.adddmm")


def test_names_and_strings_stay_text_in_source():
    evil = "x): pass\nraise SystemExit #'\""
    case = files.checked(case_of([tensor(evil, 2)], [call(evil + "2", "F.gelu", evil, approximate=evil)]))
    scope = {"F": type("F", (), {"gelu": lambda x, approximate: approximate})}
    exec(source.function_source(case), scope)
    assert scope["f"](None) == [evil]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.text(max_size=5)
    | st.sampled_from(["ref", "list", "x", "const"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=6,
)


@SEEDED
@given(st.data(), JSON)
def test_any_one_changed_value_loads_or_is_refused(data, value):
    document = holder = json.loads(Path(__file__).with_name("format_1.json").read_text())
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 4))):
            break
        holder = holder[key]
    holder[key] = value
    with contextlib.suppress(InputError):
        case = files.from_document(document, Path("test"))
        assert isinstance(case, Case)
        assert files.from_document(json.loads(files.dumps(case)), Path("again")) == case


@SEEDED
@given(st.integers(0, len(TEXT.rstrip()) - 1))
def test_every_truncation_is_refused(tmp_path_factory, length):
    with pytest.raises(InputError):
        loaded(tmp_path_factory.getbasetemp(), TEXT[:length])


def test_a_deep_case_needs_no_recursion(tmp_path):
    nodes = [call(f"v{i + 1}", "torch.sin", f"v{i}") for i in range(20_000)]
    case = replace(case_of([tensor("v0", 2)], nodes), seed=3)
    assert loaded(tmp_path, files.dumps(case)) == case
