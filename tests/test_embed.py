"""`embed` and its command, apart from the model's settings."""

import json
import os
import threading
import tracemalloc

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import twostroke
from tests.helpers import assert_close, python
from tests.sentence_models import LONG, TEXTS, edit, save_embedder
from twostroke import RequestError, TwostrokeError
from twostroke.cpu_kernels import library
from twostroke.export import export_model
from twostroke.runtime import encoder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    settings = {"prompts": {"query": "Ask: "}, "truncate_dim": 48}
    return edit(
        save_embedder(tmp_path_factory.mktemp("embed") / "source"), {"config_sentence_transformers.json": settings}
    )


@pytest.fixture(scope="module")
def path(source):
    return export_model(source, source.with_name("bundle"), "cpu", progress=False)


@pytest.fixture(scope="module")
def reference(source):
    return SentenceTransformer(str(source), device="cpu")


@pytest.fixture(scope="module")
def model(path):
    return twostroke.load(path, threads=1)


@pytest.mark.parametrize("given", ["Fox", "", ["Fox"], ("Fox", "Dog"), [("Fox", "Dog")], np.array(TEXTS)], ids=repr)
def test_the_answer_has_sentence_transformers_shape(model, reference, given):
    assert_close(model.embed(given), reference.encode(given))
    assert model.embed(given).dtype == np.float32


def test_no_texts_give_no_vectors(model):
    assert model.embed([]).shape == (0, 48)


def test_texts_keep_their_order_and_their_numbers_across_windows(model, reference, monkeypatch):
    monkeypatch.setattr(encoder, "WINDOW_TOKENS", 200)
    texts = [LONG[index % 7 : index * 13 % 90] for index in range(100)]
    assert_close(model.embed(texts), reference.encode(texts))
    with pytest.raises(RequestError, match="input 101 of 101"):
        model.embed([*texts, None])


@pytest.mark.skipif(not library.runnable_sets(), reason="the kernels need an x86-64 CPU with AVX2")
def test_batches_side_by_side_give_the_same_bits_and_leave_no_thread(path, model, monkeypatch):
    monkeypatch.setattr(encoder, "ENCODER_TOKENS", 60)
    monkeypatch.setattr(encoder, "_WORKER_TOKENS", 30)
    monkeypatch.setattr(encoder, "_LONGEST_ON_A_WORKER", 20)
    texts = [LONG[index % 7 : index * 13 % 90] for index in range(100)]
    wide = twostroke.load(path, threads=5)
    run, on_the_caller = wide._graph.run, []

    def spy(*arguments):
        on_the_caller.append(threading.current_thread() is threading.main_thread())
        return run(*arguments)

    monkeypatch.setattr(wide._graph, "run", spy)
    np.testing.assert_array_equal(wide.embed(texts), model.embed(texts))
    assert set(on_the_caller) == {True, False}  # the long texts share the threads
    np.testing.assert_array_equal(wide.encode(texts).last_hidden_state, model.encode(texts).last_hidden_state)

    mixed = [*texts[:9], ("Fox", LONG), LONG * 50, (LONG * 3, LONG * 2), ("Dog",)]  # some are tokenized together
    np.testing.assert_array_equal(wide.embed(mixed, "query"), model.embed(mixed, "query"))
    with pytest.raises(RequestError, match=r"input 11 of 11: .*Unicode"):
        wide.embed([*texts[:10], "\ud800"])

    monkeypatch.setattr(wide._graph, "run", run)
    wide.close()
    with pytest.raises(TwostrokeError, match="closed"):
        wide.embed(["Fox"] * 100)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("twostroke-batch")]


def test_many_texts_are_embedded_in_a_forked_child_and_after_the_main_thread_has_ended(path):
    code = """
import os, signal, threading, twostroke

def embed():
    print(len(twostroke.load(sys.argv[1], threads=2).embed(["the quick brown fox"] * 400)), flush=True)

embed()
if not os.fork():
    signal.alarm(20)
    embed()
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), embed())).start()
"""
    run = python(code, path, env=os.environ | {"TOKENIZERS_PARALLELISM": "true"})
    assert run.stdout.split() == ["400"] * 3, run.stderr


def test_memory_grows_by_the_vectors_alone(model, monkeypatch):
    monkeypatch.setattr(encoder, "WINDOW_TOKENS", 2048)

    def peak(count):
        tracemalloc.start()
        vectors = model.embed([LONG[:40]] * count)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, vectors.nbytes

    (few, few_vectors), (many, many_vectors) = peak(300), peak(2300)
    assert many - few < 1.5 * (many_vectors - few_vectors)


def test_mistakes_are_named(model):
    with pytest.raises(RequestError, match=r"^this model has no prompt named 'title'.*query"):
        model.embed(TEXTS, prompt_name="title")
    with pytest.raises(RequestError, match="prompt goes before a text"):
        model.embed([[2, 9, 3]], prompt_name="query")
    with pytest.raises(RequestError, match="scores no pairs"):
        model.predict(("a", "b"))


def test_a_lesser_max_length_refuses_what_it_would_change(path, reference):
    model = twostroke.load(path, max_length=16, threads=1)
    assert_close(model.embed("Fox"), reference.encode("Fox"))
    with pytest.raises(RequestError, match="max_length=16"):
        model.embed(LONG)


def test_the_command_prints_a_vector_for_each_text(path, reference, cli, tmp_path):
    (tmp_path / "texts.txt").write_bytes("\ufeffÉa\r\n\r\nb\u2028c\r\n".encode())
    status, out, err = cli("embed", path, "Fox", "--texts-file", tmp_path / "texts.txt", "--prompt-name", "query")
    assert status == 0
    assert_close(np.array(json.loads(out)), reference.encode(["Fox", "Éa", "b\u2028c"], prompt_name="query"))
    assert "blank lines" in err


def test_the_command_names_what_is_wrong(path, exported, cli, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    assert "there is no text" in cli("embed", path)[2]
    assert "is empty" in cli("embed", path, "--texts-file", tmp_path / "empty.txt")[2]
    assert "not an encoder" in cli("embed", exported(), "Fox")[2]


def test_the_command_needs_no_torch(path, reference):
    absent = ["torch", "transformers", "sentence_transformers"]
    run = python("from twostroke.cli import main; sys.exit(main())", "embed", path, "Fox", without=absent)
    assert_close(np.array(json.loads(run.stdout)), reference.encode(["Fox"]))
