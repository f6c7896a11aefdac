import importlib.metadata
import io
import json
import resource
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest
from safetensors.torch import load_file, save_file

from bridge.kernels.select import resolve_backend
from jax_moe import LLM, SamplingParams
from jax_moe.checkpoint import loading
from jax_moe.cli import main
from jax_moe.cli.generate import inputs
from jax_moe.cli.generate.output_file import ResultFile
from jax_moe.cli.generate.result import Result
from jax_moe.engine.engine import Engine
from tests.support.checkpoints import copy, edit_json, greedy_of, tokens
from tests.support.processes import ROOT, environment, python

PROMPTS = [tokens(length, seed=length).tolist() for length in (30, 2, 11)]
LINES = [{"prompt_token_ids": ids, "id": f"r{i}", "max_tokens": 9 - 3 * i} for i, ids in enumerate(PROMPTS)]
RELEASED_LINE = (ROOT / "tests/fixtures/version-1-results.jsonl").read_text()  # It answers LINES[0].
ENGINE = ["--max-num-seqs", "4", "--max-model-len", "256", "--temperature", "0"]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def generate(narrow, tmp_path, capsys):
    def run(*args, text=None, status=0, model=narrow.dense):
        if text is not None:
            (tmp_path / "in.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
            args += ("--input", tmp_path / "in.jsonl")
        assert main(["generate", "--model", str(model), *ENGINE, *map(str, args)]) == status
        out, err = capsys.readouterr()
        return err.splitlines()[-1] if status else out

    return run


@pytest.fixture(scope="module")
def want(narrow):
    return [greedy_of(narrow.oracle, line["prompt_token_ids"], line["max_tokens"]) for line in LINES]


def test_json_in_input_order(generate, want):
    results = parsed(generate("--json", text=jsonl(LINES)))
    assert [result["token_ids"] for result in results] == want
    assert [(result["id"], result["finish_reason"]) for result in results] == [(f"r{i}", "length") for i in range(3)]
    assert set(results[0]) == {"id", "text", "token_ids", "finish_reason"}


def test_text_is_streamed_in_input_order(generate):
    texts = [result["text"] for result in parsed(generate("--json", text=jsonl(LINES)))]
    assert generate(text=jsonl(LINES)) == "".join(f"--- {i} ---\n{text}\n" for i, text in enumerate(texts, 1))


def test_a_prompt_is_one_chat_message(generate, narrow_model):
    llm = LLM(narrow_model, max_num_seqs=4, max_model_len=256)
    reply = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(temperature=0, max_tokens=7))
    assert generate("Hi", "--max-tokens", 7) == reply[0].outputs[0].text + "\n"


def test_only_a_verbose_run_logs_its_set_up(narrow, capsys):
    def log_of(*flags):
        resolve_backend.cache_clear()  # It logs its choice once.
        assert main(["generate", "Hi", "--max-tokens=1", f"--model={narrow.dense}", *ENGINE, *flags]) == 0
        return capsys.readouterr().err

    assert log_of() == ""
    backend, cache = log_of("--verbose").splitlines()
    assert backend.startswith("The experts run on") and cache.startswith("The KV cache holds")


def test_without_a_tokenizer(generate, narrow, want):
    assert generate(text=jsonl(LINES[:1]), model=narrow.original) == f"{want[0]}\n"
    assert "has no tokenizer.json" in generate("Hi", model=narrow.original, status=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_windows_file_with_blank_lines(generate, want, encoding):
    text = ("\n" + jsonl(LINES).replace("\n", "\n \n").rstrip()).replace("\n", "\r\n")
    assert [result["token_ids"] for result in parsed(generate("--json", text=text.encode(encoding)))] == want


def test_seeds(generate):
    lines = jsonl([{"prompt": "a"}, {"prompt": "a"}, {"prompt": "a", "seed": 6}])
    first, second, third = parsed(generate("--json", "--temperature", 1, "--seed", 5, "--max-tokens", 9, text=lines))
    assert first != second == third


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "not valid JSON"),
        (b"[1]", "expected a JSON object"),
        (b"[" * 100_000, "the JSON is nested too deeply"),
        (b'{"prompt": "\xe9"}', "not UTF-8 text"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt_token_ids": []}, "the prompt is empty"),
        ({"prompt_token_ids": [261]}, "token id 261 is outside the vocabulary"),
        ({"prompt_token_ids": [1] * 131072}, "the prompt has 131072 tokens"),
        ({"prompt": "a", "messages": []}, "give exactly one of"),
        ({"prompt": "a", "temperature": 1}, "unknown field 'temperature'"),
        ({"prompt": "a", "cache_salt": 7}, "cache_salt must be a string"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens must be"),
        ({"messages": [{"role": "king", "content": "a"}]}, 'messages[0].role = "king" is not supported'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_before_the_model_loads(generate, monkeypatch, line, message):
    monkeypatch.delattr(loading, "build")
    text = b'{"prompt": "fine"}\n\n' + (line if isinstance(line, bytes) else json.dumps(line).encode())
    assert f"in.jsonl, line 3: {message}" in generate(text=text, status=1)


def test_files_that_tables_and_editors_write(generate, want):
    lines = [line | {"max_tokens": float(line["max_tokens"]), "seed": None} for line in LINES]
    assert [result["token_ids"] for result in parsed(generate("--json", text=jsonl(lines)))] == want
    assert "one JSON object on one line" in generate(text=json.dumps(LINES, indent=2), status=1)


def test_a_locale_that_lacks_the_characters(generate, monkeypatch):
    want = generate(text=jsonl(LINES))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    generate(text=jsonl(LINES))
    assert not want.isascii() and raw.getvalue() == want.encode("ascii", "backslashreplace")


def test_bad_flags(generate, tmp_path):
    assert "either a PROMPT or --input" in generate(status=1)
    assert "the prompt is empty" in generate(" ", status=1)
    assert "--resume needs --output" in generate("Hi", "--resume", status=1)
    assert "absent.jsonl" in generate("--input", tmp_path / "absent.jsonl", status=1)
    assert "has no prompts" in generate(text="\n", status=1)


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"jax-moe {importlib.metadata.version('jax-moe')}\n"


def test_an_error_is_one_line_and_a_failing_exit(tmp_path):
    result = python("-m", "jax_moe", "generate", "--model", tmp_path, "Hi")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"jax-moe: error: {tmp_path}/config.json is missing\n"


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_resume_after_a_line_was_cut(generate, want, tmp_path, kept):
    out = tmp_path / "out.jsonl"
    generate("--output", out, text=jsonl(LINES))
    first, _, last = out.read_text().splitlines(keepends=True)
    out.write_text(last.replace('"length"', '"kept"') + first[:kept])
    printed = parsed(generate("--output", out, "--resume", "--json", text=jsonl(LINES)))
    for results in (printed, parsed(out.read_text())):
        assert [result["token_ids"] for result in results] == want
        assert results[2]["finish_reason"] == "kept"


@pytest.fixture
def open_results(tmp_path, narrow_model):
    items = [inputs.checked("line", line, SamplingParams()) for line in LINES]
    return lambda: closing(
        ResultFile(tmp_path / "out.jsonl", items, True, lambda: {"seed": None}, narrow_model.tokenizer)
    )


@pytest.fixture
def three_results(open_results, tmp_path):
    with open_results() as file:
        for index in range(3):
            file.append(index, Result(index, 'é {"version": 🙂\r\u2028', [1, 22], "stop", {"content": None}))
    return (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize(("newline", "encoding"), [("\r", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
@pytest.mark.parametrize("ending", ["", "\n", "\n\n"])
def test_results_that_an_editor_has_saved_are_read(open_results, three_results, tmp_path, newline, encoding, ending):
    (tmp_path / "out.jsonl").write_text(three_results.rstrip() + ending, encoding, newline=newline)
    with open_results() as file:
        assert list(file.saved) == [0, 1, 2]
        with pytest.raises(ValueError, match="another run is writing"):
            open_results()
    assert (tmp_path / "out.jsonl").read_bytes() == three_results.encode()


def test_a_cut_anywhere_costs_only_the_result_that_it_falls_in(open_results, three_results, tmp_path):
    first, second, _ = three_results.splitlines(keepends=True)
    for length in range(len(second) - 1):
        (tmp_path / "out.jsonl").write_text(first + second[:length])
        with open_results() as file:
            assert list(file.saved) == [0]
        assert (tmp_path / "out.jsonl").read_text() == first


@pytest.fixture
def poisoned(narrow, want, tmp_path):
    """A checkpoint whose logits are NaN after one token, and three inputs, of which the second has that token."""
    unused = max(set(range(256)).difference(*PROMPTS, *want))
    folder = copy(narrow.mxfp4, tmp_path / "poisoned")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][unused] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    return folder, jsonl([LINES[0], {"prompt_token_ids": [1, unused]}, LINES[2]])


def test_an_input_that_fails_costs_no_other_and_is_tried_again(generate, poisoned, narrow, want, tmp_path, monkeypatch):
    folder, lines = poisoned
    out = tmp_path / "out.jsonl"
    monkeypatch.setattr("jax_moe.checkpoint.reader.Checkpoint.fingerprint", lambda _: "as if the fault had passed")

    message = generate("--output", out, "--max-tokens", 3, text=lines, model=folder, status=1)
    assert "1 of 3 inputs failed" in message and "line 2: the logits are not finite" in message
    first, failed, last = parsed(out.read_text())
    assert [first["token_ids"], last["token_ids"]] == [want[0], want[2]]
    assert failed["finish_reason"] == "error" and "not finite" in failed["error"]

    generate("--output", out, "--max-tokens", 3, "--resume", text=lines)
    before, retried, after = parsed(out.read_text())
    assert (before, after) == (first, last) and "error" not in retried
    assert retried["token_ids"] == greedy_of(narrow.oracle, parsed(lines)[1]["prompt_token_ids"], 3)


@pytest.mark.slow
def test_an_input_that_fails_on_one_of_two_ranks(poisoned, want, tmp_path):
    folder, lines = poisoned
    (tmp_path / "in.jsonl").write_text(lines)
    flags = ["--input", tmp_path / "in.jsonl", "--json", "--data-parallel-size", 2]
    result = python("-m", "jax_moe", "generate", "--model", folder, *ENGINE, *flags)
    assert [row["token_ids"] for row in parsed(result.stdout)] == [want[0], [], want[2]]
    assert result.returncode == 1 and "1 of 3 inputs failed" in result.stderr.splitlines()[-1]


def test_a_prompts_cache_salt_reaches_the_engine(generate, narrow_model, monkeypatch):
    salts = []
    submit = Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda engine, new: salts.append(new.cache_salt) or submit(engine, new))

    forms = [{"prompt": "a"}, {"prompt_token_ids": [1]}, {"messages": [{"role": "user", "content": "a"}]}]
    prompts = [form | {"cache_salt": salt} for form, salt in zip(forms, "xyz", strict=True)] + forms[:1]
    generate("--max-tokens", 1, text=jsonl(prompts))
    LLM(narrow_model, max_num_seqs=4, max_model_len=256).generate(prompts, SamplingParams(temperature=0, max_tokens=1))
    assert salts == ["x", "y", "z", None] * 2


def test_results_are_never_overwritten(generate, tmp_path):
    out = tmp_path / "out.jsonl"
    generate("--output", out, text=jsonl(LINES))
    saved = out.read_text()
    for content, flags, lines, message in [
        (saved, [], LINES, "pass --resume"),
        (saved, ["--resume"], LINES[::-1], "line 1: this result is for another input"),
        (saved.replace('"version": 2', '"version": 3'), ["--resume"], LINES, "format version 3 is newer"),
        (saved + saved.replace("length", "stop"), ["--resume"], LINES, "line 4: an earlier line has another result"),
        (saved.replace("\n", ""), ["--resume"], LINES, "not valid JSON"),
        (saved.rstrip() + ",", ["--resume"], LINES, "line 3: not valid JSON"),
        (saved.rstrip().replace('"r2",', '"r2"'), ["--resume"], LINES, "line 3: not valid JSON"),
        ("my notes", ["--resume"], LINES, "not valid JSON"),
    ]:
        out.write_text(content)
        assert message in generate("--output", out, *flags, text=jsonl(lines), status=1)
        assert out.read_text() == content


def test_resume_names_the_flags_that_differ(generate, tmp_path):
    out = tmp_path / "out.jsonl"
    generate("--output", out, text=jsonl(LINES[:1]))
    saved = out.read_text()
    for flags, message in [
        (["--temperature", 0.5, "--top-k", 3], "--temperature was 0.0 and is now 0.5; --top-k was 0 and is now 3"),
        (["--top-p", 0.5], "--top-p was 1.0"),
        (["--max-tokens", 5], "--max-tokens was 1024"),
        (["--seed", 0], "--seed was None"),
        (["--chat-template", "{{ messages }}"], "--chat-template was None"),
        (["--parse-special-tokens"], "--parse-special-tokens was False"),
        (["--kv-cache-dtype", "fp8"], "--kv-cache-dtype was auto and is now fp8"),
    ]:
        assert message in generate("--output", out, "--resume", *flags, text=jsonl(LINES), status=1)
        assert out.read_text() == saved


def test_resume_never_mixes_lossy_results_with_exact_ones(generate, tmp_path):
    out = tmp_path / "out.jsonl"
    generate("--output", out, "--kv-cache-dtype=fp8", text=jsonl(LINES[:1]))
    resume = "--output", out, "--resume", "--input", tmp_path / "in.jsonl"
    assert "--kv-cache-dtype was fp8 and is now auto" in generate(*resume, status=1)
    generate(*resume, "--kv-cache-dtype=fp8_e4m3")

    out.write_text(RELEASED_LINE)
    assert "--kv-cache-dtype was auto and is now fp8" in generate(*resume, "--kv-cache-dtype=fp8", status=1)


def test_resume_knows_a_model_by_its_contents(generate, narrow, tmp_path):
    """It may move. But training any one tensor, as an adapter does, makes it another model."""
    out = tmp_path / "out.jsonl"
    generate("--output", out, text=jsonl(LINES[:1]), model=narrow.mxfp4)
    moved = copy(narrow.mxfp4, tmp_path / "moved")

    def resume(status):
        return generate("--output", out, "--resume", text=jsonl(LINES[:1]), model=moved, status=status)

    tensors = {name: tensor.clone() for name, tensor in load_file(moved / "model.safetensors").items()}
    for name in tensors:
        save_file(tensors | {name: tensors[name] + 1}, moved / "model.safetensors")
        assert "--model was" in resume(status=1), name

    save_file(tensors, moved / "model.safetensors")
    resume(status=0)
    edit_json(moved / "config.json", sliding_window=7)
    assert "--model was" in resume(status=1)


def test_a_file_of_the_first_release_resumes(generate, want, tmp_path):
    out = tmp_path / "out.jsonl"
    out.write_text(RELEASED_LINE)
    generate("--output", out, "--resume", text=jsonl(LINES))
    assert parsed(out.read_text())[0] == json.loads(RELEASED_LINE) | {"version": 2}
    assert [result["token_ids"] for result in parsed(out.read_text())][1:] == want[1:]


@contextmanager
def files_of_at_most(size):
    """Longer writes fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_names_the_file_and_loses_nothing(generate, tmp_path):
    out = tmp_path / "out.jsonl"
    generate("--output", out, text=jsonl(LINES))
    first, second, third = out.read_text().splitlines(keepends=True)
    resume = ["--output", out, "--resume", "--input", tmp_path / "in.jsonl"]

    out.write_text(third)
    with files_of_at_most(len(third) + 20):
        assert f"cannot write {out}: File too large" in generate(*resume, status=1)
    generate(*resume)
    assert out.read_text() == first + second + third

    out.write_text(third + second + first)
    with files_of_at_most(20):
        assert f"cannot sort the complete results in {out}: File too large" in generate(*resume, status=1)
    assert out.read_text() == third + second + first
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_resume_after_a_real_kill(generate, narrow, tmp_path):
    lines = jsonl({"prompt_token_ids": [i], "max_tokens": 20 + i % 7} for i in range(48))
    whole, out = parsed(generate("--json", text=lines)), tmp_path / "out.jsonl"
    args = ["generate", "--model", narrow.dense, *ENGINE, "--input", tmp_path / "in.jsonl", "--output", out]
    with subprocess.Popen([sys.executable, "-m", "jax_moe", *args], env=environment()) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert 0 < len(out.read_text().splitlines()) < 48
    assert parsed(generate("--output", out, "--resume", "--json", text=lines)) == whole
