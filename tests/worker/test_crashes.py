import pytest
import torch
from torch._inductor import cpp_builder

from fuzzer.torch_internals.finding import code_lines
from fuzzer.worker import crashes
from oracles.differential import describe


@pytest.mark.parametrize("ending", ["", ",", "  # type: ignore[index]", ",  # noqa"])
def test_a_signature_outlives_a_comment_or_a_trailing_comma(tmp_path, ending):
    path = tmp_path / "my_pass.py"
    path.write_text(f"def fuse(meta):\n    meta['val']{ending}\n")
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    with pytest.raises(KeyError) as raised:
        scope["fuse"]({})
    assert crashes.signature(raised.value, True, (str(path),)) == "fuse: meta['val']"


@pytest.mark.parametrize(
    "line", ["all(shape[3] for shape in shapes)", "[shape[3] for shape in shapes]", "shapes[0][3]"]
)
def test_an_error_inside_a_comprehension_is_that_of_the_function_around_it(tmp_path, line):
    path = tmp_path / "my_pass.py"
    path.write_text(f"def fuse(shapes):\n    return {line}\n")
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    with pytest.raises(IndexError) as raised:
        scope["fuse"]([(1, 2)])
    place, what = code_lines.raised_at(raised.value, in_pass=True)
    assert (place.source.function, place.number, what) == ("fuse", 2, "IndexError (tuple index out)")


def test_the_words_of_an_error_leave_out_values_and_tell_a_compilers_complaints_apart():
    def words(text):
        return code_lines.lasting_words(AssertionError(text))

    assert words("node=empty, known={x}") == words("node=permute, known={y}")
    assert words("kernel, /tmp/one/a.cpp:8, index out") == words("kernel, /var/two/b.cpp:9, index out")
    built = "C++ compile error\nCommand: g++ {0}.cpp\n{0}.cpp:7:3: error: no match for '{1}(Vec<float, {0}>)'"
    assert words(built.format(1, "clamp")) == words(built.format(2, "clamp")) != words(built.format(1, "blend"))


def test_a_failed_check_is_blamed_on_the_function_that_checks_and_known_by_its_message():
    def event(*shape):
        with pytest.raises(RuntimeError) as raised:
            torch._refs.expand(torch.ones(2, 3), *shape)
        return crashes.raised_in_torch(raised.value)

    too_few, too_long = event(3), event(2, 4)
    assert too_few.function == too_long.function == "expand"
    assert too_few.raised == event(5).raised != too_long.raised


def test_what_dynamo_retells_is_known_by_the_first_error():
    with pytest.raises(RuntimeError) as raised:
        torch.compile(lambda x: x.expand(3), backend="eager", fullgraph=True)(torch.ones(2, 3))
    assert "Dynamo" not in describe(raised.value)
    assert "_dynamo" not in crashes.raised_in_torch(raised.value).source.file


def test_kernels_that_the_cpp_compiler_refuses_are_told_apart_by_its_complaint(tmp_path):
    def refused(code):
        (source := tmp_path / "kernel.cpp").write_text(code)
        with pytest.raises(Exception, match="error") as raised:
            cpp_builder.run_compile_cmd(f"{cpp_builder.get_cpp_compiler()} -fsyntax-only {source}", str(tmp_path))
        return crashes.raised_in_torch(raised.value).raised, describe(raised.value)

    unknown, said = refused("int f() { return missing; }")
    assert unknown == refused("\n\nint g() { return missing + 1; }")[0] != refused("int f() { return 1 }")[0]
    assert said.startswith("CppCompileError: ")
    assert "missing" in said


def test_a_kernel_that_triton_refuses_is_known_by_the_function_that_refuses_it(tmp_path):
    scope = {}
    exec(compile("def check(dtype):\n    raise ValueError(dtype)", f"{tmp_path}/triton/semantic.py", "exec"), scope)
    with pytest.raises(ValueError, match="int8") as raised:
        scope["check"]("int8")
    assert crashes.signature(raised.value, False, ()) == "check: ValueError"
    assert 'File "triton/semantic.py"' in crashes.traceback_text(raised.value)
