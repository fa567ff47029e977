import json

import pytest

import twostroke
from tests.families import family
from tests.helpers import python

LINES = ["the fox", " 北京, 🙂\u2028 "]


def test_flags_reach_the_model(exported, cli):
    flags = ["--do-sample", "--seed", 3, "--top-p", 0.9, "--max-new-tokens", 9, "--stop", "zz"]
    flags += ["--eos-token-id", 4, "--eos-token-id", 5]
    status, out, err = cli("generate", exported(), LINES[0], *flags, LINES[1], "--json")
    options = {"do_sample": True, "seed": 3, "top_p": 0.9, "max_new_tokens": 9, "eos_token_id": [4, 5], "stop": "zz"}
    expected = twostroke.load(exported()).generate(LINES, **options)
    assert status == 0
    assert [each["token_ids"] for each in json.loads(out)] == [each.token_ids for each in expected]
    assert "tokens/s" in err


def test_plain_output_is_the_prompt_and_its_continuation(exported, cli):
    model = twostroke.load(exported())
    assert cli("generate", exported(), "the fox")[1] == f"the fox{model.generate('the fox').text}\n"
    assert cli("generate", exported(), "--token-ids", "[4, 5]")[1].split() == list(
        map(str, model.generate([4, 5]).token_ids)
    )


@pytest.mark.parametrize("layout", ["{}\n{}\n", "{}\n{}", "\ufeff{}\r\n{}\r\n", "\n{}\r \r{}\n\n"])
def test_a_prompts_file_as_editors_save_it(exported, cli, tmp_path, layout):
    (tmp_path / "prompts.txt").write_bytes(layout.format(*LINES).encode())
    out = cli("generate", exported(), "--prompts-file", tmp_path / "prompts.txt", "--json", "--max-new-tokens", 1)[1]
    assert [each["prompt"] for each in json.loads(out)] == LINES


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"\n", "empty"),
        ("café".encode("latin-1"), "not UTF-8"),
        ("fox".encode("utf-16"), "not UTF-8"),
        ("fox".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_a_bad_prompts_file_is_one_message(exported, cli, tmp_path, content, words):
    if content is not None:
        (tmp_path / "prompts.txt").write_bytes(content)
    status, out, err = cli("generate", exported(), "--prompts-file", tmp_path / "prompts.txt", "--json")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ")
    assert words in err


def test_bench_times_both_sides_or_says_why_not(exported, cli, tmp_path):
    family("llama").save_pretrained(tmp_path)
    sizes = ["--prompt-length", 8, "--new-tokens", 30, "--threads", 1]
    timings = json.loads(cli("bench", exported(), *sizes, "--against", tmp_path, "--json")[1])
    assert min(timings["twostroke"]["prefill_ms"], timings["transformers"]["prefill_ms"], timings["bandwidth_gb_s"]) > 0
    assert "transformers was not run: the bundle was not exported from the hub" in cli("bench", exported(), *sizes)[1]
    assert "holds 160" in cli("bench", exported(), "--prompt-length", 200)[2]


def test_text_is_printed_in_an_ascii_locale(exported, tmp_path):
    (tmp_path / "prompts.txt").write_text("北京", encoding="utf-8")
    command = ["generate", exported(), "--prompts-file", tmp_path / "prompts.txt"]
    run = python(
        "from twostroke.cli import main; main()", *command, env={"PYTHONIOENCODING": "ascii"}, encoding="utf-8"
    )
    assert run.stdout.startswith("北京"), run.stderr


def test_a_jsonl_file_holds_texts_ids_and_chats(exported, cli, tmp_path):
    messages, tools = [{"role": "user", "content": "the dog"}], [{"name": "bark"}]
    lines = ["two\nlines\u2028", [5, 6], {"messages": messages}, {"messages": messages, "tools": tools}]
    lines[-1]["tool_choice"] = "none"  # this template shows no calls
    file = tmp_path / "prompts.JSONL"
    file.write_text("\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines), encoding="utf-8-sig")
    status, out, _ = cli("generate", exported(), "--prompts-file", file, "--max-new-tokens", 3, "--json")
    model = twostroke.load(exported())
    prompts = [*lines[:2], model.chat_prompt(messages), model.chat_prompt(messages, tools=tools)]
    expected = [each.token_ids for each in model.generate(prompts, max_new_tokens=3)]
    assert (status, [(each["prompt"], each["token_ids"]) for each in json.loads(out)]) == (
        0,
        list(zip(lines, expected, strict=True)),
    )


@pytest.mark.parametrize(
    "line", ["the fox", '{"prompt": "a"}', '["a"]', "3", '{"messages": [], "seed": 1}', "[" * 9999], ids=len
)
def test_a_bad_jsonl_line_is_named(exported, cli, tmp_path, line):
    (tmp_path / "prompts.jsonl").write_text(f'"fine"\n{line}\n')
    status, _, error = cli("generate", exported(), "--prompts-file", tmp_path / "prompts.jsonl")
    assert (status, "line 2 of" in error) == (1, True)
