"""llama.cpp, through llama-cpp-python's bindings of its C API. As a program, this converts a model for it."""

import ctypes
import sys

import numpy as np

from benchmarks.engines import THREADS, TOP_P, Engine, converted


class LlamaCpp(Engine):
    precisions = ("fp32", "int8", "int4")  # F32, Q8_0 and Q4_0

    def load(self, model, precision):
        import llama_cpp as llama

        self._quiet = llama.llama_log_callback(lambda *_: None)
        llama.llama_log_set(self._quiet, None)
        llama.llama_backend_init()
        source = [model] if precision == "fp32" else [str(_file(model, "fp32", [model])), precision]
        file = _file(model, precision, source)
        self.llama, self.model = (
            llama,
            llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params()),
        )
        self.vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch, self.contexts = llama.llama_batch_init(8192, 0, 1), {}

    def context(self, rows):
        llama = self.llama
        if rows not in self.contexts:
            settings = llama.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max, settings.n_batch = 1024 * rows, rows, 1024 * rows
            settings.n_threads = settings.n_threads_batch = THREADS
            self.contexts[rows] = llama.llama_init_from_model(self.model, settings)
        llama.llama_memory_clear(llama.llama_get_memory(self.contexts[rows]), False)
        return self.contexts[rows]

    def decode(self, context, entries):
        """Each entry is a token, its position, its row, and whether it wants logits."""
        batch = self.batch
        batch.n_tokens, tokens, positions, logits = len(entries), batch.token, batch.pos, batch.logits
        counts, sequences = batch.n_seq_id, batch.seq_id
        for i, (tokens[i], positions[i], sequences[i][0], logits[i]) in enumerate(entries):
            counts[i] = 1
        assert self.llama.llama_decode(context, batch) == 0

    def generate(self, prompts, count, tick=lambda: None, sample=False):
        llama, context, length, new = self.llama, self.context(len(prompts)), len(prompts[0]), []
        chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        if sample:
            for each in (
                llama.llama_sampler_init_top_k(50),
                llama.llama_sampler_init_top_p(TOP_P, 1),
                llama.llama_sampler_init_dist(0),
            ):
                llama.llama_sampler_chain_add(chain, each)
        entries = [(t, i, row, i == length - 1) for row, prompt in enumerate(prompts) for i, t in enumerate(prompt)]
        for step in range(count):
            self.decode(context, entries)
            wanted = range(length - 1, len(entries), length) if step == 0 else range(len(entries))
            new.append(
                [
                    llama.llama_sampler_sample(chain, context, i) if sample else int(self.row(context, i).argmax())
                    for i in wanted
                ]
            )
            tick()
            entries = [(token, length + step, row, True) for row, token in enumerate(new[-1])]
        llama.llama_sampler_free(chain)
        return np.transpose(new).tolist()

    def row(self, context, index):
        return np.ctypeslib.as_array(self.llama.llama_get_logits_ith(context, index), (self.vocab,))

    def logits(self, ids):
        self.decode(context := self.context(1), [(token, i, 0, True) for i, token in enumerate(ids)])
        return np.stack([self.row(context, i) for i in range(len(ids))])


def _file(model, precision, source):
    return converted(f"{precision}.gguf", model, lambda out: ["benchmarks.llama_cpp_engine", out, *source])


def _convert(out, name):
    """GPT-2 and Llama, without a vocabulary, since the benchmark gives token ids."""
    import gguf
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, is_llama = model.config, model.config.model_type == "llama"
    writer = gguf.GGUFWriter(out, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_feed_forward_length(config.intermediate_size if is_llama else 4 * config.hidden_size)
    if is_llama:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GPT2, config.num_hidden_layers
    )
    for key, parameter in model.named_parameters():
        tensor = parameter.detach()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs neighbours, not halves
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        tensor = tensor.T if ".c_" in key and tensor.ndim == 2 else tensor
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(out, source, precision):
    import llama_cpp as llama

    settings = llama.llama_model_quantize_default_params()
    settings.ftype = {"int8": llama.LLAMA_FTYPE_MOSTLY_Q8_0, "int4": llama.LLAMA_FTYPE_MOSTLY_Q4_0}[precision]
    sys.exit(llama.llama_model_quantize(source.encode(), out.encode(), ctypes.byref(settings)))


if __name__ == "__main__":
    (_convert if len(sys.argv) == 3 else _quantize)(*sys.argv[1:])
