# A task for lm-evaluation-harness: bits per byte on held-out.jsonl, in the folder that you run it from or beside this file.
task: local_text
dataset_path: json
dataset_kwargs:
  data_files: {test: held-out.jsonl}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list:
  - metric: bits_per_byte
