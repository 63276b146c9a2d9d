# T5-base's pre-training, by span corruption. On 8 cores it has the paper's budget: 2^16 tokens
# for 2^19 steps.
# The sizes are written out, so that planning it needs neither the network nor the data.
# data.root holds train.txt and val.txt, with a document on each line; or C4's own files.
model:
  name: hf_seq2seq
  args:
    model_type: t5
    vocab_size: 32128
    d_model: 768
    d_kv: 64
    d_ff: 3072
    num_layers: 12
    num_heads: 12
data:
  name: text
  root: data/corpus
  tokenizer: google-t5/t5-base
  corruption: 0.15
  span_length: 3
  max_length: 512
  max_target_length: 128  # The corrupted spans make a target of 114 tokens.
# Adafactor steps by min(lr, 1 / sqrt(step)), which is T5's schedule.
optimizer: {name: adafactor, lr: 1e-2}
precision: bf16
max_steps: 524_288
batch_size: 16
log_every: 100
eval: {every_steps: 5000, max_examples: 10_000}
checkpoint: {every_steps: 5000}
