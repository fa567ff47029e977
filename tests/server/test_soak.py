"""A short soak. `make soak` runs a long one."""

import twostroke
from tests.server.mixture import Mixture
from tests.server.running import serving
from tests.server.soak import Soak, soaking


def test_mixed_requests_get_the_python_apis_answers(tiny, encoders, tmp_path):
    with soaking(tmp_path / "log", [tiny, *encoders]) as soak:
        soak.run(range(300))
    assert soak.faults == []
    assert soak.outcomes == {"right": 270, "refused": 15, "cancelled": 15}


def test_the_soak_notices_a_wrong_answer_on_every_route(tiny, encoders, model, monkeypatch):
    with (
        serving(tiny, *encoders) as server,
        twostroke.load(encoders[0], threads=1) as embedder,
        twostroke.load(encoders[1], threads=1) as reranker,
    ):
        served = server.models["tiny"].model
        right = served.astream
        monkeypatch.setattr(
            served, "astream", lambda prompts, **options: right(prompts, **options | {"logit_bias": {70: 100}})
        )
        monkeypatch.setattr(embedder, "embed", lambda texts, embed=embedder.embed: embed(texts) + 0.001)
        monkeypatch.setattr(reranker, "predict", lambda pairs, predict=reranker.predict: predict(pairs) + 0.001)
        soak = Soak(server, Mixture(model, embedder, reranker))
        soak.run(range(60))
    routes = {fault.split()[2].removeprefix("/v1/") for fault in soak.faults if " is not " in fault}
    assert routes == {"chat/completions", "completions", "responses", "embeddings", "rerank"}
