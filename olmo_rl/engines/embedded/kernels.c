/* The steps of decoding one token for each of a few rows, in float32. kernels.py compiles this for the machine.
 *
 * Activations are stored a feature at a time: x[feature * rows + row], with `rows` padded to a multiple of LANES. One
 * vector then holds a feature of many rows, and the weights are read just once, in their own order, with no packing.
 * Each result is summed by one thread in a fixed order, so it depends neither on the threads nor on the other rows.
 */

#include <stdint.h>

/* A tile of a product is what fits in the registers: TILE_OUTPUTS outputs of up to three groups of rows. */
#if defined(__AVX512F__)
enum { LANES = 16, TILE_OUTPUTS = 8 };
#elif defined(__AVX__)
enum { LANES = 8, TILE_OUTPUTS = 4 };
#else
enum { LANES = 4, TILE_OUTPUTS = 8 };
#endif
enum { PAGE = 16 }; /* As in cache.py. */

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(pointer) (*(Vector *)(pointer))

/* glibc has a vector form of expf. math.h admits that only under -ffast-math, which would break NaN. */
__attribute__((simd("notinbranch"), const)) float expf(float);
float sqrtf(float);

long lanes(void) { return LANES; }

/* Inside a product, a vector holds two neighbouring inputs of each of GROUP rows, and meets two neighbouring weights.
 * So even the few rows of a long tail fill it. */
enum { GROUP = LANES / 2 };
typedef int64_t TwoFloats __attribute__((aligned(4), may_alias));
typedef int64_t TwoFloatsRepeated __attribute__((vector_size(4 * LANES)));

static inline __attribute__((always_inline)) void multiply_tile(
    const float *weight, const float *bias, const float *paired, float *out, long inputs, long rows, int groups) {
    Vector sums[TILE_OUTPUTS][3] = {0};
    const float *next_weights = weight + TILE_OUTPUTS * inputs;
    for (long input = 0; input < inputs; input += 2) {
        /* The next tile's weights come from memory while this one computes. */
        __builtin_prefetch(next_weights + TILE_OUTPUTS * input, 0, 2);
        for (int output = 0; output < TILE_OUTPUTS; output++) {
            Vector two = (Vector)((TwoFloatsRepeated){0} | *(const TwoFloats *)(weight + output * inputs + input));
            for (int g = 0; g < groups; g++)
                sums[output][g] += two * AT(paired + (g * inputs + input) * GROUP);
        }
    }
    float halves[TILE_OUTPUTS][3 * LANES];
    for (int output = 0; output < TILE_OUTPUTS; output++)
        for (int g = 0; g < groups; g++)
            AT(halves[output] + g * LANES) = sums[output][g];
    for (int output = 0; output < TILE_OUTPUTS; output++) {
        float offset = bias ? bias[output] : 0.0f;
#pragma omp simd
        for (int row = 0; row < groups * GROUP; row++)
            out[output * rows + row] = halves[output][2 * row] + halves[output][2 * row + 1] + offset;
    }
}

/* out = weight @ x + bias, in the first `used_rows` rows. `paired` is room for a copy of x.
 * There must be at least TILE_OUTPUTS outputs, and an even number of inputs. */
void product(
    const float *weight, const float *bias, const float *x, float *paired, float *out, long outputs, long inputs,
    long used_rows, long rows) {
    long groups = (used_rows + GROUP - 1) / GROUP;
#pragma omp parallel
    {
#pragma omp for
        for (long input = 0; input < inputs; input += 2)
            for (long g = 0; g < groups; g++) {
                float *pairs = paired + (g * inputs + input) * GROUP;
#pragma omp simd
                for (long row = 0; row < GROUP; row++) {
                    pairs[2 * row] = x[input * rows + g * GROUP + row];
                    pairs[2 * row + 1] = x[(input + 1) * rows + g * GROUP + row];
                }
            }
#pragma omp for schedule(guided, 4) nowait
        for (long start = 0; start < outputs; start += TILE_OUTPUTS) {
            /* A last tile that is not whole overlaps the one before. */
            long first = start + TILE_OUTPUTS <= outputs ? start : outputs - TILE_OUTPUTS;
            const float *w = weight + first * inputs, *b = bias ? bias + first : 0;
            for (long g = 0; g < groups;) {
                long left = groups - g;
                int taken = left == 4 ? 2 : left > 3 ? 3 : left;
                const float *pairs = paired + g * inputs * GROUP;
                float *corner = out + first * rows + g * GROUP;
                /* Spelled out, so that each call has a constant, and its sums stay in registers. */
                if (taken == 1)
                    multiply_tile(w, b, pairs, corner, inputs, rows, 1);
                else if (taken == 2)
                    multiply_tile(w, b, pairs, corner, inputs, rows, 2);
                else
                    multiply_tile(w, b, pairs, corner, inputs, rows, 3);
                g += taken;
            }
            /* The other kernels compute on the padding too, and stray denormals there would slow them. */
            if (groups * GROUP < rows)
                for (long output = first; output < first + TILE_OUTPUTS; output++)
                    for (long row = 0; row < GROUP; row++)
                        out[output * rows + groups * GROUP + row] = 0;
        }
    }
}

/* One pair of an adapter's matrices, and the first of the outputs that it adds to. As `_table_of` in decoder.py. */
typedef struct {
    const float *down, *up;
    int64_t rank, outputs, first_output;
} Factors;

enum { RANK_MULTIPLE = 8 }; /* As in model.py. */

/* low = down @ x, for RANK_MULTIPLE rows of `down` and one vector of the rows of x. */
static inline void project_down(const float *down, const float *x, float *low, long inputs, long rows) {
    Vector sums[RANK_MULTIPLE] = {0};
    for (long input = 0; input < inputs; input++) {
        __builtin_prefetch(down + RANK_MULTIPLE * (inputs + input), 0, 2);
        for (int r = 0; r < RANK_MULTIPLE; r++)
            sums[r] += down[r * inputs + input] * AT(x + input * rows);
    }
    for (int r = 0; r < RANK_MULTIPLE; r++)
        AT(low + r * rows) = sums[r];
}

/* One output of up @ low, for one vector of rows. */
static inline Vector project_up(const float *up, const float *low, long rank, long rows) {
    Vector sums[4] = {0};
    __builtin_prefetch(up + 16 * rank, 0, 2);
    for (long r = 0; r < rank; r += 4)
        for (int j = 0; j < 4; j++)
            sums[j] += up[r + j] * AT(low + (r + j) * rows);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* out += up @ down @ x for each of `factors`, in the rows whose `owned` has all bits set. `low` is room for all of
 * their down @ x. Masking bits, unlike multiplying by 0, keeps one adapter's NaN out of the other rows. */
void add_adapter(
    const Factors *factors, const int32_t *owned, const float *x, float *low, float *out, long count, long inputs,
    long rows) {
    long first = 0, end = rows;
    while (first < rows && !owned[first])
        first++;
    while (end > first && !owned[end - 1])
        end--;
    first = first / LANES * LANES;
#pragma omp parallel
    {
        float *own_low = low;
        for (const Factors *f = factors; f < factors + count; own_low += f->rank * rows, f++)
#pragma omp for nowait
            for (long r = 0; r < f->rank; r += RANK_MULTIPLE)
                for (long row = first; row < end; row += LANES)
                    project_down(f->down + r * inputs, x + row, own_low + r * rows + row, inputs, rows);
#pragma omp barrier
        own_low = low;
        for (const Factors *f = factors; f < factors + count; own_low += f->rank * rows, f++)
#pragma omp for nowait
            for (long output = 0; output < f->outputs; output++)
                for (long row = first; row < end; row += LANES) {
                    Vector sum = project_up(f->up + output * f->rank, own_low + row, f->rank, rows);
                    sum = (Vector)((Mask)sum & *(const Mask *)(owned + row));
                    AT(out + (f->first_output + output) * rows + row) += sum;
                }
    }
}

/* RMS norm of each run of `size` features. `out` may be `x`. */
void rms_norm(const float *x, const float *weight, float *out, long features, long size, long rows, double eps) {
    for (long start = 0; start < features; start += size)
        for (long row = 0; row < rows; row += LANES) {
            long at = start * rows + row;
            Vector squares = {0}, scale;
            for (long i = 0; i < size; i++)
                squares += AT(x + at + i * rows) * AT(x + at + i * rows);
            for (int lane = 0; lane < LANES; lane++)
                scale[lane] = 1 / sqrtf(squares[lane] / size + (float)eps);
            for (long i = 0; i < size; i++)
                AT(out + at + i * rows) = AT(x + at + i * rows) * scale * weight[i];
        }
}

/* RoPE, in place, on heads whose pairs of features lie side by side. `cos` and `sin` have a feature for each pair. */
void rotate(float *x, const float *cos, const float *sin, long heads, long pairs, long rows) {
    for (long head = 0; head < heads; head++)
        for (long pair = 0; pair < pairs; pair++)
            for (long row = 0; row < rows; row += LANES) {
                float *real = x + 2 * (head * pairs + pair) * rows + row, *imaginary = real + rows;
                Vector c = AT(cos + pair * rows + row), s = AT(sin + pair * rows + row);
                Vector a = AT(real), b = AT(imaginary);
                AT(real) = a * c - b * s;
                AT(imaginary) = a * s + b * c;
            }
}

/* gate = silu(gate) * up */
void gate(float *gate, const float *up, long count) {
#pragma omp parallel for
    for (long start = 0; start < count; start += LANES)
#pragma omp simd
        for (long i = start; i < start + LANES; i++)
            gate[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
}

/* One head of one layer's cache, and one row's pages in it. */
typedef struct {
    float *keys, *values;
    const int32_t *pages;
    long key_heads, size;
} HeadCache;

static inline float *page_of_keys(HeadCache cache, long position) {
    return cache.keys + cache.pages[position / PAGE] * cache.key_heads * cache.size * PAGE;
}

static inline float *value_at(HeadCache cache, long position) {
    return cache.values + ((long)cache.pages[position / PAGE] * PAGE + position % PAGE) * cache.key_heads * cache.size;
}

/* One query over the positions from `first` to `last`. `size` must be a multiple of 16. */
static void attend_one(const float *query, HeadCache cache, long first, long last, float *mixed) {
    long start = first / PAGE * PAGE;
    float scores[last - start + PAGE];
    for (long position = start; position <= last; position += PAGE)
        for (long offset = 0; offset < PAGE; offset += LANES) {
            const float *keys = page_of_keys(cache, position) + offset;
            Vector sums[4] = {0}; /* Four, so that no sum waits for the one before. */
            for (long i = 0; i < cache.size; i += 4)
                for (int j = 0; j < 4; j++)
                    sums[j] += query[i + j] * AT(keys + (i + j) * PAGE);
            AT(scores + position - start + offset) = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }

    /* Scores outside the range come from memory that may never have been written, and are not looked at. */
    float *odds = scores + first - start, largest = odds[0], total = 0;
    long count = last - first + 1;
#pragma omp simd reduction(max : largest)
    for (long i = 0; i < count; i++)
        largest = odds[i] > largest ? odds[i] : largest;
#pragma omp simd reduction(+ : total)
    for (long i = 0; i < count; i++) {
        odds[i] = expf(odds[i] - largest);
        total += odds[i];
    }

    for (long i = 0; i < cache.size; i += LANES)
        AT(mixed + i) = (Vector){0};
    for (long position = first; position <= last; position++) {
        const float *value = value_at(cache, position);
        float share = odds[position - first] / total;
        for (long i = 0; i < cache.size; i += LANES)
            AT(mixed + i) += share * AT(value + i);
    }
}

/* Stores each row's key and value at its position, and attends to at most `window` positions up to there. */
void attend(
    const float *qkv, float *out, float *keys, float *values, const int32_t *tables, const int64_t *positions,
    long table_width, long used_rows, long rows, long heads, long key_heads, long size, long window, double scale) {
    long group = heads / key_heads;
#pragma omp parallel for collapse(2) schedule(dynamic, 4)
    for (long key_head = 0; key_head < key_heads; key_head++)
        for (long row = 0; row < used_rows; row++) {
            HeadCache cache = {
                keys + key_head * size * PAGE, values + key_head * size, tables + row * table_width, key_heads, size};
            long last = positions[row], first = last < window ? 0 : last - window + 1;
            float *new_key = page_of_keys(cache, last) + last % PAGE, *new_value = value_at(cache, last);
            for (long i = 0; i < size; i++) {
                new_key[i * PAGE] = qkv[((heads + key_head) * size + i) * rows + row];
                new_value[i] = qkv[((heads + key_heads + key_head) * size + i) * rows + row];
            }
            for (long head = key_head * group; head < (key_head + 1) * group; head++) {
                float query[size], mixed[size];
                for (long i = 0; i < size; i++)
                    query[i] = qkv[(head * size + i) * rows + row] * (float)scale;
                attend_one(query, cache, first, last, mixed);
                for (long i = 0; i < size; i++)
                    out[(head * size + i) * rows + row] = mixed[i];
            }
        }
}

/* From a feature at a time to a row at a time, without the padding. */
void transpose(const float *x, float *out, long features, long used_rows, long rows) {
#pragma omp parallel for
    for (long start = 0; start < features; start += 64)
        for (long row = 0; row < used_rows; row++)
            for (long feature = start; feature < start + 64 && feature < features; feature++)
                out[row * features + feature] = x[feature * rows + row];
}
