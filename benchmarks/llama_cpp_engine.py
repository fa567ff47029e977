"""llama.cpp, through llama-cpp-python's bindings of its C API."""

import numpy as np

from benchmarks.engines import THREADS, TOP_K, TOP_P, Engine
from benchmarks.llama_cpp_files import gguf_of

_MOST_TOKENS = 8192  # in one call
_PADDING = 256  # it rounds each sequence's cache up to this


class LlamaCpp(Engine):
    precisions = ("fp32", "int8", "int4")

    @staticmethod
    def convert(model, precision, stored, weights, **settings):
        return gguf_of(model, stored, weights)

    def load(self, file, precision, stored, weights, **settings):
        """`settings` are fields of llama_context_params."""
        import llama_cpp as llama

        self._quiet = llama.llama_log_callback(lambda *_: None)
        llama.llama_log_set(self._quiet, None)
        llama.llama_backend_init()
        self.llama = llama
        self.model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        self.vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch = llama.llama_batch_init(_MOST_TOKENS, 0, 1)
        self.settings = settings
        self._context = None
        self._shape = None

    def context(self, rows, length):
        """An empty one, which is made again only when its shape changes."""
        llama = self.llama
        capacity = -(-length // _PADDING) * _PADDING
        if self._shape != (rows, capacity):
            if self._context:
                llama.llama_free(self._context)
            parameters = llama.llama_context_default_params()
            parameters.n_ctx = parameters.n_batch = rows * capacity
            parameters.n_seq_max = rows
            parameters.n_threads = parameters.n_threads_batch = THREADS
            for name, value in self.settings.items():
                setattr(parameters, name, value)
            self._context = llama.llama_init_from_model(self.model, parameters)
            self._shape = (rows, capacity)
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        return self._context

    def timed(self, prompts, count, sample=False):
        self.context(len(prompts), len(prompts[0]) + count)  # so that making it is not timed
        return super().timed(prompts, count, sample)

    def decode(self, context, entries):
        """Each entry is a token, its position, its row, and whether it wants logits."""
        batch = self.batch
        batch.n_tokens = len(entries)
        # ctypes makes a new object each time that a field is read, and this loop is timed.
        tokens, positions, logits = batch.token, batch.pos, batch.logits
        counts, sequences = batch.n_seq_id, batch.seq_id
        for i, (token, position, row, wants_logits) in enumerate(entries):
            tokens[i] = token
            positions[i] = position
            counts[i] = 1
            sequences[i][0] = row
            logits[i] = wants_logits
        status = self.llama.llama_decode(context, batch)
        assert status == 0

    def sampler(self):
        llama = self.llama
        chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_k(TOP_K))
        llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_p(TOP_P, 1))
        llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(0))
        return chain

    def generate(self, prompts, count, tick=lambda: None, sample=False):
        length = len(prompts[0])
        context = self.context(len(prompts), length + count)
        sampler = self.sampler()

        def choose(index):
            if sample:
                return self.llama.llama_sampler_sample(sampler, context, index)
            return int(self.row(context, index).argmax())

        new = []
        entries = [(t, i, row, i == length - 1) for row, prompt in enumerate(prompts) for i, t in enumerate(prompt)]
        for step in range(count):
            self.decode(context, entries)
            wanted = range(length - 1, len(entries), length) if step == 0 else range(len(entries))
            new.append([choose(index) for index in wanted])
            tick()
            entries = [(token, length + step, row, True) for row, token in enumerate(new[-1])]
        self.llama.llama_sampler_free(sampler)
        return np.transpose(new).tolist()

    def row(self, context, index):
        return np.ctypeslib.as_array(self.llama.llama_get_logits_ith(context, index), (self.vocab,))

    def logits(self, ids):
        context = self.context(1, len(ids))
        self.decode(context, [(token, i, 0, True) for i, token in enumerate(ids)])
        return np.stack([self.row(context, i) for i in range(len(ids))])
