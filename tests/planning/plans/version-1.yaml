plan_version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
recommended:
  quantization:
    bits: 5
    group_size: 64
    embedding_bits: auto
    modules_to_not_convert: null
    overrides:
      '*.down_proj':
        bits: 6
    max_size: null
    calibration: null
    portable: false
    compute_dtype: bfloat16
    backend: auto
    int8_activations: auto
  parallelism: data
  context_length: 4096
  batch_size: 253
reasons:
  bits: as asked, and it fits
  dtype: compute capability 8.0 has it, with float32's range
  parallelism: it fits one GPU, so run a copy on each of 2
notes: []
architecture: LlamaForCausalLM
hardware:
  cores: 8
  instruction_sets:
  - avx2
  memory: 68719476736
  bandwidth: null
  gpus:
  - name: A100
    memory: 42949672960
    compute_capability: 8.0
    bandwidth: 1555000000000
  - name: A100
    memory: 42949672960
    compute_capability: 8.0
    bandwidth: 1555000000000
parameters: 134515008
dtype: bfloat16
context_length: 4096
batch_size: 1
kv_cache_bytes: 94371840
activation_bytes: 57737216
bits: 5
mixed: false
weight_bytes: 95480320
checkpoint_bytes: 95485128
peak_load_bytes: 121827840
fits: true
largest_batch: 253
parallelism: data
placement_reason: it fits one GPU, so run a copy on each of 2
estimated_quantize_seconds: 0.269
estimated_tokens_per_second: 72.046
widths:
- bits: null
  mixed: false
  weight_bytes: 269030272
  checkpoint_bytes: 269030016
  peak_load_bytes: 294196096
  fits: true
  largest_batch: 252
  parallelism: data
  placement_reason: it fits one GPU, so run a copy on each of 2
  estimated_quantize_seconds: 0.0
  estimated_tokens_per_second: 72.046
- bits: 8
  mixed: false
  weight_bytes: 132418048
  checkpoint_bytes: 132422856
  peak_load_bytes: 158433792
  fits: true
  largest_batch: 253
  parallelism: data
  placement_reason: it fits one GPU, so run a copy on each of 2
  estimated_quantize_seconds: 0.269
  estimated_tokens_per_second: 72.046
- bits: 7
  mixed: false
  weight_bytes: 122464768
  checkpoint_bytes: 122469576
  peak_load_bytes: 148591104
  fits: true
  largest_batch: 253
  parallelism: data
  placement_reason: it fits one GPU, so run a copy on each of 2
  estimated_quantize_seconds: 0.269
  estimated_tokens_per_second: 72.046
- bits: 6
  mixed: false
  weight_bytes: 112511488
  checkpoint_bytes: 112516296
  peak_load_bytes: 138748416
  fits: true
  largest_batch: 253
  parallelism: data
  placement_reason: it fits one GPU, so run a copy on each of 2
  estimated_quantize_seconds: 0.269
  estimated_tokens_per_second: 72.046
- bits: 5
  mixed: false
  weight_bytes: 95480320
  checkpoint_bytes: 95485128
  peak_load_bytes: 121827840
  fits: true
  largest_batch: 253
  parallelism: data
  placement_reason: it fits one GPU, so run a copy on each of 2
  estimated_quantize_seconds: 0.269
  estimated_tokens_per_second: 72.046
- bits: 4
  mixed: false
  weight_bytes: 85527040
  checkpoint_bytes: 85531848
  peak_load_bytes: 111985152
  fits: true
  largest_batch: 253
  parallelism: data
  placement_reason: it fits one GPU, so run a copy on each of 2
  estimated_quantize_seconds: 0.269
  estimated_tokens_per_second: 72.046
- bits: 3
  mixed: false
  weight_bytes: 75573760
  checkpoint_bytes: 75578568
  peak_load_bytes: 103908480
  fits: true
  largest_batch: 253
  parallelism: data
  placement_reason: it fits one GPU, so run a copy on each of 2
  estimated_quantize_seconds: 0.269
  estimated_tokens_per_second: 72.046
- bits: 2
  mixed: false
  weight_bytes: 65620480
  checkpoint_bytes: 65625288
  peak_load_bytes: 103908480
  fits: true
  largest_batch: 253
  parallelism: data
  placement_reason: it fits one GPU, so run a copy on each of 2
  estimated_quantize_seconds: 0.269
  estimated_tokens_per_second: 72.046
