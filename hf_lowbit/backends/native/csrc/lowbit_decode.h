/* The part of the C interface that runs attention and whole layers. lowbit.h has the conventions. */
#ifndef LOWBIT_DECODE_H
#define LOWBIT_DECODE_H

#include "lowbit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A dtype of keys and values alone. A head is turned by a Hadamard transform, which spreads its outlier channels, and
 * stored as int8 codes plus 128 and then their float32 scale. Its items are bytes. Attention reads, and ignores, up to
 * LOWBIT_INT8_OVERREAD tokens after the last. */
enum { LOWBIT_ROTATED_INT8 = 3, LOWBIT_INT8_OVERREAD = 18, LOWBIT_HEAD_MULTIPLE = 16 };

/* Up to this many queries, the attention kernel of decoding is the faster. */
enum { LOWBIT_MOST_DECODED_TOKENS = 17 };

/* Attention heads as [batch, head, token, head_size], with strides in items and the last dimension contiguous. */
typedef struct {
  void* data;
  int64_t dtype, batch_stride, head_stride, token_stride;
} lowbit_heads;

/* Absent, or [batch, query, key] and 1 where the query sees the key. The core takes from it the run of keys that each
 * query sees, so padding and windows cost nothing, and reads it key by key only where that run has gaps. */
typedef struct {
  const uint8_t* data;
  int64_t batch_stride, query_stride;
} lowbit_mask;

typedef struct {
  lowbit_heads queries, keys, values, outputs;
  int64_t batch, heads, key_heads, head_size, query_count, key_count;
  double scale;
  double softcap;      /* 0, or the bound that tanh gives the scores */
  lowbit_floats sinks; /* absent, or for each head the score of one more key, whose value is zero */
  int64_t causal;      /* without a mask: the last query sees every key, and each one before it sees one fewer */
  lowbit_mask mask;
} lowbit_attention;

/* A program works on float32 registers of [row, stride], where a row is a token. They lie one after another, and
 * `place` is the sum of the strides before this one. An operand is some columns of one; with no width it is absent. */
typedef struct {
  int64_t place, stride, start, width;
} lowbit_operand;

enum lowbit_activation { LOWBIT_IDENTITY, LOWBIT_SILU, LOWBIT_GELU_TANH, LOWBIT_SIGMOID, LOWBIT_GELU };

/* Those up to LOWBIT_CLAMP work on each row alone. */
enum lowbit_operation_kind {
  LOWBIT_LOAD,     /* target = the step's inputs, or with `variant` its side inputs */
  LOWBIT_STORE,    /* the step's outputs = first */
  LOWBIT_NORM,     /* target = each `size` of first, centred if `variant`, over its RMS, * (weight + scale) + bias */
  LOWBIT_ROTATE,   /* the rotary embedding of each `size` of target; with `variant` both halves share their angles */
  LOWBIT_ACTIVATE, /* target = the activation `variant` of first, * second */
  LOWBIT_ADD,      /* target = first * scale * the one value of weight * the one column of third + second */
  LOWBIT_DEINTERLEAVE, /* target = every other `size` of first, from the one numbered `variant` */
  LOWBIT_CLAMP,    /* holds target within `limit` of zero */
  LOWBIT_MATMUL,   /* target = linears[0] of first */
  LOWBIT_DENSE,    /* target = (first @ weight.T + bias) * scale + second */
  LOWBIT_ATTEND,   /* caches keys `second` and values `third`, if any, and attends with first. There are `count`
                      heads of keys. `limit` is the softcap, and `weight` the sinks */
  LOWBIT_CROSS_ATTEND, /* attends with first over all of the encoder's `count` heads of keys and values */
  LOWBIT_EXPERTS,  /* target = the mixture of first's best `count` experts by the scores `second`, whose shares sum to 1
                      if `size`, and are then multiplied by the experts' `weight`. Each has two linears, gate with up
                      and then down. `variant` is the activation; with a `limit`, gate and up alternate and are
                      clamped, and `scale` sharpens the gate. `third` is room */
  LOWBIT_CONVOLVE, /* target = the causal convolution of each column of first with `size` taps of weight, + bias */
  LOWBIT_RECUR,    /* target = the gated delta rule on first, which is `count` heads of `size` queries, as many keys,
                      and then the values. Each head of values writes at the rate sigmoid(second), and decays at the
                      rate exp(weight) * softplus(third + bias) */
};

typedef struct {
  int64_t kind;
  lowbit_operand target, first, second, third;
  int64_t size, count, variant;
  double scale, limit, epsilon;
  lowbit_floats weight, bias;
  const lowbit_linear* linears;
} lowbit_operation;

typedef struct {
  const lowbit_operation* operations;
  int64_t count;
  int64_t row_floats; /* the sum of the registers' strides */
} lowbit_program;

/* Floats as [batch, token, width], with strides in items and the last dimension contiguous. */
typedef struct {
  void* data;
  int64_t dtype, batch_stride, token_stride, width;
} lowbit_rows;

/* Absent, or the places of a batch of one in a pool of `slots` tokens that several texts share. There a token's heads lie
 * side by side, and the mask alone says which keys are whose. */
typedef struct {
  const int64_t* written; /* for each of the step's tokens */
  const int64_t* read;    /* for each key of the mask: the step's tokens and the cache's `end` others, in any order */
  int64_t slots;
} lowbit_paging;

/* One layer's keys and values, of sequences that have equally many. */
typedef struct {
  lowbit_heads keys, values;
  int64_t start, end, capacity; /* those from `start` to `end` are held; a step writes its own there, and moves `end` */
  int64_t dropped;              /* the position of the token at 0 */
  int64_t window;               /* 0, or the most keys that a query sees */
} lowbit_cache;

/* What one layer keeps of a segment. */
typedef struct {
  lowbit_cache* cache; /* an earlier layer's, if the program has no keys of its own */
  const lowbit_cache* encoder_cache;
  lowbit_floats convolution_state; /* [sequence, column, tap]: the last inputs */
  lowbit_floats recurrent_state;   /* float32 [sequence, head, key, value] */
} lowbit_memory;

/* Some sequences of a step, which bring equally many tokens and share their caches. A token's result depends on its
 * sequence and on `is_prefill`, which chooses the attention kernel, and not on the step's other tokens or the threads. */
typedef struct {
  int64_t sequences, tokens, is_prefill;
  const lowbit_memory* memories; /* one for each layer */
} lowbit_segment;

/* A layer's arguments besides its inputs. */
typedef struct {
  lowbit_rows side_inputs, cos, sin;
  lowbit_mask mask; /* only with a single segment. Absent is the causal mask, within the cache's window */
  int64_t mask_keys;
  lowbit_paging paging;
} lowbit_arguments;

typedef struct {
  const lowbit_program* program;
  const lowbit_arguments* arguments;
} lowbit_layer;

/* A ragged batch on its way through some layers. Its rows are the segments' tokens one after another, and each
 * `lowbit_rows` has them as [batch, tokens]. */
typedef struct {
  int64_t batch, tokens;
  const lowbit_layer* layers;
  const lowbit_segment* segments;
  int64_t layer_count, segment_count;
  lowbit_rows inputs, hidden, outputs; /* `hidden` is what passes between layers, and ends as the last one's inputs */
  /* Null, or to run only some operations of one layer: the registers of every row, which outlast the call. */
  float* registers;
  int64_t first_operation, end_operation;
} lowbit_step;

LOWBIT_API int lowbit_attend_heads(const lowbit_attention* attention);
/* Converts heads from one dtype to another. */
LOWBIT_API int lowbit_copy_heads(const lowbit_heads* source, const lowbit_heads* target, int64_t batch, int64_t heads,
                                 int64_t tokens, int64_t head_size);
/* A program must pass this once before it is run. */
LOWBIT_API int lowbit_check_program(const lowbit_program* program);
/* Changes nothing if it returns LOWBIT_CACHE_FULL. */
LOWBIT_API int lowbit_forward(const lowbit_step* step);

#ifdef __cplusplus
}
#endif
#endif
