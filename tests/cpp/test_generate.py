"""twostroke-generate prints what `twostroke generate` prints, on the same kernels: here, onnxruntime's own."""

import json
import os
import subprocess

import pytest

import twostroke
from tests.cpp.programs import flags, without_python
from tests.helpers import GPT2, SMOLLM2, edit_json, reseal, tokens
from tests.test_released_formats import ANSWERS, FORMAT_1
from twostroke.bundle.integrity import _manifest_digest

PROMPTS = ["the", "the quick brown fox, 狐 🦊", "and then the other animals watch them running " * 3]
SAMPLING = {"do_sample": True, "seed": 7}
OPTIONS = [
    {},
    {"max_new_tokens": 1},
    {"max_length": 60, "min_length": 60},
    {"fill_context": True},
    SAMPLING,
    SAMPLING | {"seed": 2**64 - 1, "temperature": 1.7, "top_k": 0},
    SAMPLING | {"temperature": 0.6, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.4},
    SAMPLING | {"top_k": 0, "min_p": 0.1, "num_return_sequences": 4},
    SAMPLING | {"stop": ["e", "th"], "max_new_tokens": 40},
    {"repetition_penalty": 0.5, "no_repeat_ngram_size": 2},
    {"presence_penalty": -3.0, "frequency_penalty": 0.7, "logit_bias": {40: 9.0, 41: 8.5}},
    {"logit_bias": {40: 90.0, 41: 60.0, 42: 30.0}, "suppress_tokens": [40], "begin_suppress_tokens": [41]},
    {"logit_bias": {2: 90.0}, "eos_token_id": [1, 2], "min_new_tokens": 3, "skip_special_tokens": False},
    {"eos_token_id": list(range(100, 160))},
    {"forced_eos_token_id": [9, 8], "max_new_tokens": 4},
]


@pytest.fixture(autouse=True)
def _onnxruntimes_kernels(monkeypatch):
    monkeypatch.setenv("TWOSTROKE_CPU_KERNELS", "0")


@pytest.fixture
def same_output(build, cli):
    """Runs both programs, and gives the output once it is known to be the same."""

    def compare(*arguments):
        status, expected, _ = cli("generate", *arguments)
        run = build.run(*arguments)
        assert (status, run.returncode) == (0, 0), run.stderr
        assert without_reuse(run.stdout) == without_reuse(expected.replace("\r\n", "\n").replace("\r", "\n"))
        return run.stdout

    return compare


def without_reuse(output):
    """Only Python reuses prefixes."""
    return [line for line in output.split("\n") if '"cached_tokens"' not in line]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options) or "defaults")
def test_options(same_output, exported, options):
    same_output(exported(), *PROMPTS, "--json", *flags(**options))


def test_the_same_options_as_the_bundles_defaults(plain, bundle, exported):
    original = (bundle / "generation_config.json").read_text()
    for options in OPTIONS:
        (bundle / "generation_config.json").write_text(original)
        saved = {"stop_strings" if name == "stop" else name: value for name, value in options.items()}
        edit_json(bundle / "generation_config.json", **saved)
        assert plain.generate(bundle, PROMPTS) == plain.generate(exported(), PROMPTS, **options), options


def test_flags_win_over_defaults_and_idle_defaults_change_nothing(same_output, bundle):
    idle = {"typical_p": 0.5, "guidance_scale": 1.0, "token_healing": False, "bad_words_ids": None, "use_cache": True}
    overridden = {"do_sample": True, "num_beams": 4, "max_new_tokens": 2, "top_k": "many"}
    edit_json(bundle / "generation_config.json", eos_token_id=[2, 9999], **idle, **overridden)
    same_output(bundle, "the", "--json", *flags(do_sample=False, num_beams=1, max_length=9, top_k=0))


def test_a_default_length_shrinks_to_the_room_left(same_output, bundle):
    edit_json(bundle / "generation_config.json", max_new_tokens=10**6, min_new_tokens=10**6)
    same_output(bundle, PROMPTS[2], "--json")


def test_an_empty_prompt_starts_from_the_named_token(same_output, exported):
    same_output(exported(), "", "--json", *flags(bos_token_id=1, forced_bos_token_id=77, begin_suppress_tokens=5))


@pytest.mark.parametrize("more", [[], ["--max-batch=2"], ["--do-sample", "--seed=1", "--num-return-sequences=3"]])
def test_streamed_lines_come_in_the_prompts_order(same_output, exported, more):
    same_output(exported(), *PROMPTS, *flags(eos_token_id=list(range(100, 130))), *more)


def test_prompts_with_dashes_and_flags_between_them(same_output, exported):
    same_output(exported(), "- a list item", "--device", "cpu", "-5 degrees", "--stop", "a b", "-")


def test_token_ids(same_output, exported):
    same_output(exported(), "--token-ids", "5 6 7", "[8, 9]")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prompts.txt", "\ufeffthe fox\r\n\r\n\u00a0\u3000\x1c\n  the 狐 \rthe dog"),
        ("prompts.JSONL", '\ufeff"two\\nlines"\r\n[5, 6]\n \n'),
    ],
)
def test_a_prompts_file_as_editors_save_it(same_output, exported, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    same_output(exported(), "first", "--prompts-file", tmp_path / name, "--json")


def test_a_prompt_gives_the_same_tokens_alone_and_in_any_row(plain, exported):
    prompts = [tokens(count) for count in (1, 7, 40)]
    alone = [plain.generate(exported(), [prompt], **SAMPLING)[0] for prompt in prompts]
    assert plain.generate(exported(), prompts, **SAMPLING) == alone
    assert plain.generate(exported(), prompts[::-1] * 7, **SAMPLING) == alone[::-1] * 7


def test_unseeded_samples_differ(plain, exported):
    rows = [row for _ in range(2) for row in plain.generate(exported(), ["the"] * 2, do_sample=True, temperature=9)]
    assert len({tuple(row["token_ids"]) for row in rows}) == 4


def test_sampling_options_without_sampling_get_a_warning(plain, exported):
    assert "warning: decoding is greedy" in plain.run(exported(), "the", "--temperature=0.7").stderr


def test_a_padding_token_that_cannot_be_read_is_never_generated(same_output, build, bundle):
    edit_json(bundle / "manifest.json", refused_token=40)
    reseal(bundle)
    (row,) = json.loads(same_output(bundle, "the", "--json", *flags(logit_bias={40: 90})))
    assert 40 not in row["token_ids"]
    assert "padding token" in build.error(bundle, "--token-ids", "5 40")


@pytest.mark.parametrize("name", ["decoder", "quantized"])
def test_a_format_1_bundle_answers_as_it_did(build, name):
    prompt = twostroke.load(FORMAT_1 / name).tokenizer.encode("the quick fox").ids
    (row,) = build.generate(FORMAT_1 / name, [prompt], max_new_tokens=6)
    assert row["token_ids"] == ANSWERS[name]["token_ids"]


def test_a_bundle_works_linked_read_only_and_with_no_home(plain, bundle, tmp_path):
    edit_json(bundle / "manifest.json", hub_id="模型 \x7f 😀", numbers=[1e-5, 1e-4, 1e16, 1e15, -0.0, 2.0, 0.1, 5e-324])
    fields = json.loads((bundle / "manifest.json").read_text())
    fields["manifest_sha256"] = _manifest_digest(fields)
    (bundle / "manifest.json").write_bytes(json.dumps(fields, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    linked = tmp_path / "模型 with spaces"
    linked.mkdir()
    for file in bundle.iterdir():
        file.chmod(0o444)
        (linked / file.name).symlink_to(file)
    run = plain.run(linked, "the", TWOSTROKE_CACHE="")
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_real_models_from_text(plain, cli, exported, name):
    prompts = ["A two-stroke engine is", "  naïve café 東京 🙂\n\n1234", "The quick brown fox. " * 130]
    arguments = [exported(name), *prompts, "--json", *flags(**SAMPLING, top_p=0.9, max_new_tokens=8)]
    assert without_reuse(plain.run(*arguments).stdout) == without_reuse(cli("generate", *arguments)[1])


def test_text_is_streamed_and_a_closed_pipe_ends_the_program(plain, exported):
    """The whole answer would fit in the pipe, so only a program that writes as it goes can meet its closed end."""
    command = [plain.program, exported(GPT2), "Once", *flags(min_new_tokens=1000)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=without_python()) as process:
        assert os.read(process.stdout.fileno(), 4) == b"Once"
        process.stdout.close()
        assert process.wait() == -13
