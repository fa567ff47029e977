# A model wrote the items and their answers. They are there to compare two backends, not to grade one.
task: choices
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/server/outside/tasks/items.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
