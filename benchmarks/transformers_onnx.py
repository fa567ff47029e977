"""The graphs of transformers' own ONNX exporter, on onnxruntime. As a program, this exports them."""

import sys

import numpy as np

from benchmarks.engines import THREADS, TOP_K, TOP_P, Engine
from benchmarks.store import converted


class TransformersOnnx(Engine):
    """The exporter comes with no generation loop, so this is the plainest one."""

    @staticmethod
    def convert(model, precision):
        return converted("transformers-onnx", model, lambda out: [__name__, out, model])

    def load(self, folder, precision):
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = THREADS
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        files = (next(folder.rglob(f"*{stage}*.onnx")) for stage in ("prefill", "decode"))
        self.prefill, self.decode = (ort.InferenceSession(file, options) for file in files)

    def run(self, session, ids, start, cache):
        batch, length = ids.shape
        feed = {"input_ids": ids, "position_ids": np.tile(np.arange(start, start + length), (batch, 1)), **cache}
        feed["attention_mask"] = np.ones((batch, start + length), np.int64)
        logits, *present = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        names = (f"input.{each.name.removeprefix('output.')}" for each in session.get_outputs()[1:])
        return logits, dict(zip(names, present, strict=True))

    def generate(self, prompts, count, tick=lambda: None, sample=False):
        from twostroke.runtime.sampling import Choice, choose

        ids = np.array(prompts)
        cache = {}
        new = []
        start = 0
        for step in range(count):
            logits, cache = self.run(self.decode if step else self.prefill, ids, start, cache)
            choice = Choice([], counter=step, temperature=float(sample), top_k=TOP_K, top_p=TOP_P)
            new.append([choose(row, choice) for row in logits[:, -1]])
            start += ids.shape[1]
            ids = np.array(new[-1])[:, None]
            tick()
        return np.transpose(new).tolist()

    def logits(self, ids):
        return self.run(self.prefill, np.array([ids]), 0, {})[0][0]


def _export(out, model):
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.exporters import OnnxConfig, OnnxExporter

    source = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    example = torch.randint(99, (2, 6))
    inputs = {"input_ids": example, "attention_mask": torch.ones_like(example)}
    config = OnnxConfig(dynamic=True, ort_fusions="cpu")
    OnnxExporter().export_for_generation(source, inputs, config).save_pretrained(out)


if __name__ == "__main__":
    _export(*sys.argv[1:])
