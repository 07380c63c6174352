/* The part of the C interface that runs attention and whole layers. lowbit.h has the conventions. */
#ifndef LOWBIT_DECODE_H
#define LOWBIT_DECODE_H

#include "lowbit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Attention heads as [batch, head, token, head_size], with strides in items and the last dimension contiguous. */
typedef struct {
  void* data;
  int64_t dtype, batch_stride, head_stride, token_stride;
} lowbit_heads;

enum { LOWBIT_HEAD_MULTIPLE = 16 };

typedef struct {
  lowbit_heads queries, keys, values, outputs;
  int64_t batch, heads, key_heads, head_size, query_count, key_count;
  double scale;
  int64_t causal;      /* the last query sees every key, and each one before it sees one fewer */
  const uint8_t* mask; /* null, or [batch, query, key] and non-zero where the query sees the key */
  int64_t mask_batch_stride, mask_query_stride;
} lowbit_attention;

typedef struct {
  lowbit_floats weight;
  double epsilon;
} lowbit_norm;

/* A pre-norm decoder layer with RMS norms, rotary attention and a gated SiLU. The two head norms may be absent. */
typedef struct {
  lowbit_linear query, key, value, output, gate, up, down;
  lowbit_norm attention_norm, mlp_norm, query_norm, key_norm;
  int64_t heads, key_heads, head_size;
  double scale;
} lowbit_decoder_layer;

typedef struct {
  int64_t dtype, batch, tokens, width, past, capacity;
  const void* inputs; /* [batch, tokens, width], as are the outputs */
  void* outputs;
  const void *cos, *sin; /* [batch, tokens, head_size] */
  int64_t angle_batch_stride;
  void *keys, *values; /* [batch, key_heads, capacity, head_size]; the step's are written after the `past` ones */
  const uint8_t* mask; /* [batch, tokens, past + tokens]; null is the causal mask */
  int64_t mask_batch_stride;
} lowbit_decoder_step;

LOWBIT_API int lowbit_attend(const lowbit_attention* attention);
LOWBIT_API int lowbit_decode(const lowbit_decoder_layer* layer, const lowbit_decoder_step* step);

#ifdef __cplusplus
}
#endif
#endif
