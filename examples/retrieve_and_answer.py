"""Answers a question from some notes: embeddings find candidates, a reranker orders them, and a chat model reads them.

twostroke export sentence-transformers/all-MiniLM-L6-v2 -o bundles/embedder
twostroke export cross-encoder/ms-marco-MiniLM-L6-v2 -o bundles/reranker
twostroke export HuggingFaceTB/SmolLM2-135M-Instruct -o bundles/smol
twostroke serve bundles/embedder bundles/reranker bundles/smol &
pip install openai
python examples/retrieve_and_answer.py "How much oil goes into the fuel?"
"""

import argparse
import os

import numpy as np
from openai import OpenAI

NOTES = [
    "Mix one part of two-stroke oil into fifty parts of petrol.",
    "Set the spark plug's gap to 0.5 mm.",
    "Wash the air filter in soapy water after every ten hours of use.",
    "Before winter, drain the tank and run the carburettor dry.",
    "Close the choke to start a cold engine, and open it once the engine fires.",
    "The warranty lasts two years from the day of purchase.",
]


def retrieve(client: OpenAI, question: str, notes: list[str], count: int) -> list[str]:
    answer = client.embeddings.create(model="embedder", input=[question, *notes])
    vectors = np.array([each.embedding for each in answer.data])
    similarities = vectors[1:] @ vectors[0]  # this model's vectors have length 1
    return [notes[index] for index in np.argsort(-similarities)[:count]]


def rerank(client: OpenAI, question: str, notes: list[str], count: int) -> list[str]:
    body = {"model": "reranker", "query": question, "documents": notes, "top_n": count}
    answer = client.post("/rerank", body=body, cast_to=object)  # OpenAI has no such route, so its package has no method
    return [notes[result["index"]] for result in answer["results"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    arguments = parser.parse_args()
    client = OpenAI(base_url=arguments.url, api_key=os.environ.get("TWOSTROKE_API_KEY", "none").split(",")[0])

    candidates = retrieve(client, arguments.question, NOTES, count=4)
    (note,) = rerank(client, arguments.question, candidates, count=1)
    print(f"From the note: {note}")
    messages = [{"role": "user", "content": f"{note}\n\nAnswer from that note: {arguments.question}"}]
    for chunk in client.chat.completions.create(
        model="smol", messages=messages, temperature=0, max_tokens=64, stream=True
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
