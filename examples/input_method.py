"""A worked example of export_module: a pinyin input method, exported part by part and as a whole.

Run `python -m examples.input_method` for each part's error and speed beside eager torch and torch.compile.
"""

import tempfile
import time

import numpy as np
import torch
from torch import nn

import twostroke
from twostroke.export import export_module

WIDTH, HEADS, SLOTS, PINYIN, EXPERTS, TOP = 512, 8, 8, 24, 20, 2
CHARACTERS, LETTERS, LONGEST = 4000, 30, 128


def masked_softmax(scores, mask):
    """A row with nothing to attend to gets zeros. Filling with -inf would give it NaN."""
    hidden = mask == 0
    return scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(hidden, 0)


class AttentionPooling(nn.Module):
    """One vector for a sequence. A token's type, text or pinyin, adds to its score."""

    def __init__(self):
        super().__init__()
        self.score, self.type_bias = nn.Linear(WIDTH, 1), nn.Embedding(2, 1)

    def forward(self, x, mask, token_types):
        weights = masked_softmax((self.score(x) + self.type_bias(token_types)).squeeze(-1), mask)
        return (weights.unsqueeze(1) @ x).squeeze(1)


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return x + self.body(x)


class SlotMemory(nn.Module):
    """The characters that were chosen last, the newest first. 0 is an empty slot."""

    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH, padding_idx=0)
        self.slots = nn.Parameter(torch.randn(SLOTS, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, history):
        return self.norm(self.characters(history) + self.slots)


class CrossAttentionFusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, context, context_mask):
        def heads(tensor):
            return tensor.unflatten(-1, (HEADS, -1)).transpose(1, 2)

        scores = heads(self.query(x)) @ heads(self.key(context)).transpose(2, 3) * (WIDTH // HEADS) ** -0.5
        mixed = masked_softmax(scores, context_mask[:, None, None]) @ heads(self.value(context))
        return self.norm(x + self.out(mixed.transpose(1, 2).flatten(2)))


class ContextEncoder(nn.Module):
    """The text before the cursor, then the letters typed so far, where 0 is none."""

    def __init__(self):
        super().__init__()
        self.characters, self.letters = nn.Embedding(CHARACTERS, WIDTH), nn.Embedding(LETTERS, WIDTH)
        self.text_places = nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.pinyin_places = nn.Parameter(torch.randn(PINYIN, WIDTH))
        self.attention, self.block = CrossAttentionFusion(), ResidualBlock()

    def forward(self, text, text_mask, pinyin):
        parts = self.characters(text) + self.text_places[: text.shape[1]], self.letters(pinyin) + self.pinyin_places
        x, mask = torch.cat(parts, 1), torch.cat([text_mask, (pinyin != 0).long()], 1)
        token_types = torch.cat([torch.zeros_like(text), torch.ones_like(pinyin)], 1)
        return {"context": self.block(self.attention(x, x, mask)), "mask": mask, "token_types": token_types}


class MixtureOfExperts(nn.Module):
    """Every expert runs, and all but the best two get weight 0. A loop over the chosen would depend on the data."""

    def __init__(self):
        super().__init__()
        self.router, self.up = nn.Linear(WIDTH, EXPERTS), nn.Linear(WIDTH, EXPERTS * WIDTH)
        self.down = nn.Linear(EXPERTS * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        scores = self.router(x)
        best, chosen = scores.topk(TOP)
        weights = torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1))
        inner = nn.functional.gelu(self.up(x)).unflatten(-1, (EXPERTS, WIDTH))
        return {"mixed": x + self.down((inner * weights.unsqueeze(-1)).flatten(-2)), "chosen": chosen}


class InputMethod(nn.Module):
    """Scores the next character."""

    def __init__(self):
        super().__init__()
        self.encoder, self.pooling, self.memory = ContextEncoder(), AttentionPooling(), SlotMemory()
        self.fusion, self.experts, self.head = CrossAttentionFusion(), MixtureOfExperts(), nn.Linear(WIDTH, CHARACTERS)

    def forward(self, text, text_mask, pinyin, history):
        context, mask, token_types = self.encoder(text, text_mask, pinyin).values()
        slots = self.fusion(self.memory(history), context, mask)
        mixed, chosen = self.experts(slots + self.pooling(context, mask, token_types).unsqueeze(1)).values()
        return {"logits": self.head(mixed.mean(1)), "chosen": chosen}


def inputs(part, batch, length, seed=0):
    """Random inputs for a part. The last row is fully masked."""
    generator = torch.Generator().manual_seed(seed)

    def ids(count, *shape):
        return torch.randint(count, (batch, *shape), generator=generator)

    def vectors(count):
        return torch.randn(batch, count, WIDTH, generator=generator)

    kept = torch.arange(batch)[:, None] < batch - 1
    mask = (torch.arange(length) <= ids(length, 1)).long() * kept
    typed = {"text": ids(CHARACTERS, length), "text_mask": mask, "pinyin": ids(LETTERS, PINYIN) * kept}
    return {
        AttentionPooling: {"x": vectors(length), "mask": mask, "token_types": ids(2, length)},
        ResidualBlock: {"x": vectors(length)},
        SlotMemory: {"history": ids(CHARACTERS, SLOTS)},
        CrossAttentionFusion: {"x": vectors(SLOTS), "context": vectors(length), "context_mask": mask},
        ContextEncoder: typed,
        MixtureOfExperts: {"x": vectors(SLOTS)},
        InputMethod: typed | {"history": ids(CHARACTERS, SLOTS)},
    }[part]


PARTS = (
    AttentionPooling,
    ResidualBlock,
    SlotMemory,
    CrossAttentionFusion,
    ContextEncoder,
    MixtureOfExperts,
    InputMethod,
)


def milliseconds(run, given):
    run(**given)
    time.sleep(0.1)  # the last engine's threads stop spinning
    times = []
    for _ in range(30):
        start = time.perf_counter()
        run(**given)
        times.append(time.perf_counter() - start)
    return 1e3 * np.median(times)


@torch.no_grad()
def main(parts=PARTS):
    print("| Part | Error | ms: twostroke | eager torch | torch.compile |\n|---|---|---|---|---|")
    for part in parts:
        module, given = part().eval(), inputs(part, batch=4, length=32, seed=1)
        with tempfile.TemporaryDirectory() as folder:
            exported = twostroke.load(export_module(module, inputs(part, 3, 10), folder, "cpu", progress=False))
        expected = module(**given)
        expected = expected if isinstance(expected, dict) else {"output": expected}
        arrays = {name: tensor.numpy() for name, tensor in given.items()}
        error = max(
            twostroke.compare(found, expected[name]).max_rel_error for name, found in exported(**arrays).items()
        )
        times = milliseconds(exported, arrays), milliseconds(module, given), milliseconds(torch.compile(module), given)
        print(f"| {part.__name__} | {error:.0e} |", " | ".join(f"{each:.2f}" for each in times), "|", flush=True)


if __name__ == "__main__":
    main()
