// Mixture of experts: the choice of each token's experts, and their MLPs, each over all the tokens that chose it.
#include "pool.h"
#include "simd.h"

#define MAX_EXPERTS 1024  // sizes buffers on the stack

struct route_args {
    struct pool *pool;
    const float *logits, *bias;  // the second may be NULL
    int32_t *chosen;
    float *weights;
    int64_t tokens, experts, top_k, sigmoid, normalised, groups, top_groups;
    double scale;
};

// Even among NaNs it gives an index in range.
static int64_t take_best(float *merits, int64_t count, float *merit) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++) best = merits[i] > merits[best] ? i : best;
    *merit = merits[best];
    merits[best] = -INFINITY;
    return best;
}

static void bar_weak_groups(const struct route_args *args, float *merits) {
    const int64_t size = args->experts / args->groups;
    float group_merits[MAX_EXPERTS], kept[MAX_EXPERTS], spent[MAX_EXPERTS], first, second;
    memcpy(kept, merits, args->experts * sizeof(float));
    memcpy(spent, merits, args->experts * sizeof(float));
    for (int64_t group = 0; group < args->groups; group++) {
        take_best(spent + group * size, size, &first);
        take_best(spent + group * size, size, &second);
        group_merits[group] = first + second;
    }
    for (int64_t i = 0; i < args->experts; i++) merits[i] = -INFINITY;
    for (int64_t place = 0; place < args->top_groups; place++) {
        const int64_t group = take_best(group_merits, args->groups, &first);
        memcpy(merits + group * size, kept + group * size, size * sizeof(float));
    }
}

static void route_range(const void *job, int64_t begin, int64_t end) {
    const struct route_args *args = job;
    const int64_t experts = args->experts, top_k = args->top_k;
    float scores[MAX_EXPERTS], merits[MAX_EXPERTS], merit;
    for (int64_t token = begin; token < end; token++) {
        const float *logits = args->logits + token * experts;
        float peak = logits[0], total = 0, *weights = args->weights + token * top_k;
        for (int64_t i = 0; i < experts; i++) peak = logits[i] > peak ? logits[i] : peak;
        for (int64_t i = 0; i < experts; i++)
            total += scores[i] = args->sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - peak);
        const float poison = total * 0;  // a NaN score must show in the output, chosen or not
        for (int64_t i = 0; i < experts; i++) {
            if (!args->sigmoid) scores[i] /= total;
            merits[i] = args->bias ? scores[i] + args->bias[i] : logits[i];
        }
        if (args->top_groups < args->groups) bar_weak_groups(args, merits);
        total = 1e-20f;
        for (int64_t place = 0; place < top_k; place++)
            total += weights[place] = scores[args->chosen[token * top_k + place] = take_best(merits, experts, &merit)];
        for (int64_t place = 0; place < top_k; place++)
            weights[place] = weights[place] * (float)args->scale / (args->normalised ? total : 1) + poison;
    }
}

int stoker_route(const struct route_args *args) {
    run_rows(args->pool, route_range, args, args->tokens, args->experts * args->top_k);
    return OK;
}

struct stacked {
    struct matrix first;
    int64_t data_bytes, scale_bytes;  // from one expert to the next
};

struct mix_args {
    struct pool *pool;
    struct stacked gate_up, down;
    const float *x;
    const int32_t *chosen;
    const float *weights;
    float *out;   // zeroed
    float *work;  // [tokens * (hidden + 3 * width)]
    int64_t tokens, x_stride, top_k, first_expert, experts, weigh_input, may_round;
};

static int multiply(const struct mix_args *args, const struct stacked *all, int64_t expert, const float *x, float *out,
                    int64_t rows) {
    struct linear_args linear = {args->pool, all->first, x, NULL, out, rows, all->first.depth, 0, args->may_round};
    linear.weight.data += expert * all->data_bytes;
    if (linear.weight.scales) linear.weight.scales += expert * all->scale_bytes;
    return stoker_linear(&linear);
}

// The place of `expert` among the token's choices, or -1.
INLINE int64_t find_choice(const struct mix_args *args, int64_t token, int64_t expert) {
    for (int64_t pair = token * args->top_k; pair < (token + 1) * args->top_k; pair++)
        if (args->chosen[pair] == args->first_expert + expert) return pair;
    return -1;
}

int stoker_mix_experts(const struct mix_args *args) {
    const int64_t hidden = args->down.first.features, width = args->down.first.depth;
    float *rows = args->work, *gate_up = rows + args->tokens * hidden, *gated = gate_up + args->tokens * 2 * width;
    for (int64_t expert = 0; expert < args->experts; expert++) {
        int64_t count = 0, pair;
        for (int64_t token = 0; token < args->tokens; token++) {
            if ((pair = find_choice(args, token, expert)) < 0) continue;
            float *row = memset(rows + count++ * hidden, 0, hidden * sizeof(float));
            add_scaled(row, args->x + token * args->x_stride, args->weigh_input ? args->weights[pair] : 1, hidden);
        }
        if (!count) continue;
        if (multiply(args, &args->gate_up, expert, rows, gate_up, count)) return OUT_OF_MEMORY;
        stoker_swiglu(&(struct swiglu_args){args->pool, gate_up, gated, count, width, 2 * width});
        if (multiply(args, &args->down, expert, gated, rows, count)) return OUT_OF_MEMORY;
        for (int64_t token = 0, row = 0; row < count; token++)
            if ((pair = find_choice(args, token, expert)) >= 0)
                add_scaled(args->out + token * hidden, rows + row++ * hidden, args->weigh_input ? 1 : args->weights[pair], hidden);
    }
    return OK;
}
