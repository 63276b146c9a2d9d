# Fine-tunes T5-small. Needs the `hf` and `text-metrics` extras, and downloads the model once.
# data.root holds train.jsonl and val.jsonl, with lines like {"text": "...", "target": "..."}.
# To try it on a toy task: python -m xlatrain.hf.sample data/pairs
model: {name: hf_seq2seq, pretrained: google-t5/t5-small}
data:
  name: text
  root: data/pairs
  max_length: [16, 128, 512]
  max_target_length: [8, 32, 128]
optimizer: {name: adafactor, lr: 1e-2}
schedule: {name: linear, warmup_steps: 10}
eval:
  generate: {max_new_tokens: 128}
  metrics: [rouge]
epochs: 3
global_batch_size: 64
